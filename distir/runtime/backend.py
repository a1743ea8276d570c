"""What a session needs of the simulator or of MPI."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar, runtime_checkable

from distir.dtypes import Array
from distir.runtime.comm_ops import Asked
from distir.runtime.manifest import Port
from distir.runtime.memory import Need
from distir.runtime.verify import CommSite

R = TypeVar("R")


@runtime_checkable
class Backend(Protocol):
    """Hosts ranks, and answers their requests.

    One whose failed runs end the process may set `ends_on_fault`. No one can then see the state half updated,
    so a session lets optimizers overwrite it.
    """

    leads: bool
    """Whether this is the process that gets the outputs and reports errors."""

    def together(self) -> AbstractContextManager[None]:
        """A context for work that does not communicate. If it fails in any process, all raise one error."""

    def host(self, ranks: Sequence[int]) -> Sequence[int]:
        """Which of the program's ranks run in this process."""

    def connect(self, comm_sites: Mapping[int, Sequence[CommSite]]) -> None:
        """Verify the ranks' collectives against each other, and make their groups."""

    def reserve(self, needs: Iterable[Need], shared: int) -> None:
        """Refuse a run that cannot fit. `shared` is the size of the global inputs."""

    def run(self, ranks: Mapping[int, Generator[Asked, Any, R]]) -> dict[int, R]:
        """Run each hosted rank to its end, and give its result."""

    def gather(self, name: str, port: Port, pieces: Mapping[int, Array], everywhere: bool) -> Array | None:
        """A global array from the hosted ranks' shards; None in a process that is not to get it."""

    def abandon(self, error: BaseException) -> None:
        """End the whole job, unless every process has this error: the others would wait for ever."""

    def close(self) -> None:
        """Release the groups."""
