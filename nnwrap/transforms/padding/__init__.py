"""A graph with open sizes as one with fixed sizes, which serves every call up to them.

Each open axis is given room for its largest size, and the true sizes are fed. What lies beyond them is never read as
data: it is replaced by an op's identity wherever that op's axis signature says that positions meet.
"""

from nnwrap.transforms.padding.bucket import Bucket, NotPaddableError
from nnwrap.transforms.padding.padder import padded_request

__all__ = ["Bucket", "NotPaddableError", "padded_request"]
