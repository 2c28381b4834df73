"""`lite plan`: one rank's real setup and step, run on fake tensors, show what each mesh needs."""
