"""Loading weights. The model's own `load_state_dict` decides what fits, and a load that fails changes nothing."""

from lite.train.loading.load import Misfit, WeightLoad, left_out, load_state_dict

__all__ = ["Misfit", "WeightLoad", "left_out", "load_state_dict"]
