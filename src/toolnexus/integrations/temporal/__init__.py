"""The same agents on many workers. Temporal says who runs which tree, and the store holds all that is in it."""

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise ImportError("workers need Temporal's SDK: pip install 'toolnexus-trio[temporal]'") from error

from ._cluster import Cluster, open_cluster
from ._map import JobResults

__all__ = ["Cluster", "JobResults", "open_cluster"]
