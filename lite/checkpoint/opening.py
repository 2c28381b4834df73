"""Opening whatever a path holds, on one rank or on all."""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch

from lite.checkpoint.archive import EVERYTHING, DamagedCheckpoint, Share, read_file
from lite.checkpoint.capture import dotted
from lite.checkpoint.checks import names_with_nan
from lite.checkpoint.foreign import Writer, foreign_writer, read_foreign
from lite.checkpoint.format import FIRST_VERSION, KEY, NEWEST_VERSION
from lite.checkpoint.generators import generators_from_data
from lite.checkpoint.safetensors_files import holds_safetensors, read_safetensors
from lite.checkpoint.shards import read_folder
from lite.checkpoint.storage import Kind, Location, reading
from lite.collectives.channel import Channel, portable
from lite.errors import MisconfigurationException
from lite.nested import walk
from lite.pieces import whole


class Opened(NamedTuple):
    """A checkpoint of either form. Its large tensors are mapped or `Stored`, not read."""

    content: Any
    #: What Lite adds to the script's state. Empty if it added nothing.
    own_entry: dict[str, Any]
    #: Who wrote it, if it is another framework's folder.
    foreign_writer: Writer | None = None
    is_safetensors: bool = False

    def names_with_nan(self, among: Collection[str] | None = None) -> list[str]:
        """The weights in which the save found NaN. If it did not look, the tensors `among` these, or all, are read."""
        if "nan" in self.own_entry:
            return list(self.own_entry["nan"])
        leaves = {dotted(path): leaf for path, leaf in walk(self.content) if among is None or dotted(path) in among}
        return names_with_nan(leaves, torch.device("cpu"))


def kind_of_checkpoint(where: Location) -> Kind:
    """A file or a folder. Raises if there is neither."""
    with reading(where):
        kind = where.kind()
        if kind is Kind.NOTHING:
            where.check_bucket()
    if kind is Kind.NOTHING:
        raise FileNotFoundError(f"There is no checkpoint at {where.shown}.")
    return kind


def read_checkpoint(where: Location, weights_only: bool, share: Share | None = None) -> Opened:
    """With a `share`, that part of the tensors is verified now. Without, a folder's are verified as they are read."""
    kind = kind_of_checkpoint(where)
    if holds_safetensors(where, kind):
        return Opened(read_safetensors(where, kind), {}, is_safetensors=True)
    if kind is Kind.FILE:
        content = read_file(where, weights_only, share or EVERYTHING)
    elif writer := foreign_writer(where):
        return Opened(read_foreign(where, writer, weights_only, share), {}, writer)
    else:
        content = read_folder(where, weights_only, share)
    own_entry = take_own_entry(content)
    check_version(where, own_entry)
    return Opened(generators_from_data(content), own_entry)


def take_own_entry(content: Any) -> dict[str, Any]:
    """Remove Lite's entry from the content. Beside nothing but tensors it is an attribute, and else a key."""
    if not isinstance(content, dict):
        return {}
    own_entry = content.pop(KEY, None) or getattr(content, "__dict__", {}).pop(KEY, None)
    return own_entry if isinstance(own_entry, dict) else {}


def check_version(where: Location, own_entry: dict[str, Any]) -> None:
    version = own_entry.get("version", FIRST_VERSION)
    if version > NEWEST_VERSION:
        raise MisconfigurationException(
            f"{where.shown} has format version {version}, and this Lite reads up to {NEWEST_VERSION}. Upgrade Lite."
        )


def read_together(where: Location, weights_only: bool, channel: Channel, machine: int) -> Opened:
    """Each rank reads for itself, and all of it is verified when any returns.

    If some cannot see rank 0's file, all get it from rank 0.
    """
    sources = channel.meet("load", channel.together("load", lambda: _source_of(where, machine, channel.rank)))
    if sources[0] is not None and None in sources:
        return channel.on_rank_zero("load", lambda: whole(read_checkpoint(where, weights_only)))  # type: ignore[no-any-return]

    peers = [rank for rank, source in enumerate(sources) if source == sources[channel.rank]]
    try:
        opened = read_checkpoint(where, weights_only, Share(peers.index(channel.rank), len(peers)))
    except Exception as error:
        _raise_gravest(channel, error)
        raise
    _raise_gravest(channel, None)
    return opened


def _source_of(where: Location, machine: int, rank: int) -> Hashable:
    """Equal on the ranks that can split the verifying among them. None if this rank sees nothing there."""
    with reading(where):
        kind = where.kind()
    if kind is Kind.NOTHING:
        return None
    if kind is Kind.FOLDER:
        return where.url
    # A file's tensors are not verified again as they are used, so only ranks that map the same memory count.
    return (where.url, machine) if where.local else rank


def _raise_gravest(channel: Channel, own: Exception | None) -> None:
    """All ranks must draw one conclusion. A failure to read leaves damage open, and damage explains any other error."""
    failures = channel.meet("load", own and portable(own))
    for kind in (OSError, DamagedCheckpoint, Exception):
        if isinstance(own, kind):
            return
        for rank, failure in zip(channel.ranks, failures, strict=True):
            if isinstance(failure, kind):
                failure.add_note(f"This happened on rank {rank}.")
                raise failure from None
