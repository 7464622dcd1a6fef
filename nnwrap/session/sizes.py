"""Which sizes get a program of their own, and which share one."""

from dataclasses import dataclass, field

_FIXED_VALUES = 2  # an axis may take this many sizes, as the batch does in an epoch, before it counts as varying
_PROMOTING_RUNS = 256  # sizes that make up most runs for this long are worth compiling for
_MOST_EXACT = 8
_SMALLEST_STEP, _FINER_UP_TO, _FINER_FROM = 16, 128, 512

# For each unknown size: None if it is fixed, or else the place of the first that has always been equal to it.
Groups = tuple[int | None, ...]


def bucket_of(size: int, is_rows: bool, is_alone: bool) -> range:
    """The sizes that are padded to the same length as this one: 16, 32, 48, 64, 96, 128, 192 ... 512, 640, 768 ...

    A row may be a whole image, so a few rows are only padded to a power of two. A size that `is_alone` in varying
    also has 80 and 112. With others, each further bucket would multiply the programs.
    """
    if not size:
        return range(1)
    octave = 1 << (size - 1).bit_length()
    if is_rows and size <= _SMALLEST_STEP:
        return range(octave // 2 + 1, octave + 1)
    is_fine = size > _FINER_FROM or (is_alone and size <= _FINER_UP_TO)
    step = max(octave // (8 if is_fine else 4), _SMALLEST_STEP)
    top = -(-size // step) * step
    return range(top - step + 1, top + 1)


@dataclass
class SizeHistory:
    """What a function has learned from the unknown sizes of its calls.

    A shared program rounds a little differently from an exact one. So this, and no cache or clock, decides which
    of them runs, and a Network saves it: a resumed run then makes the same choices.
    """

    seen: list[list[int]] = field(default_factory=list)  # the calls that showed something new
    exact: list[list[int]] = field(default_factory=list)
    leader: list[int] = field(default_factory=list)  # the sizes that lead a majority vote among the shared runs
    lead: int = 0
    repeats: list[int] = field(default_factory=list)  # the first numbers of runs that were made in one call

    def __post_init__(self) -> None:
        self._regroup()

    def _regroup(self) -> None:
        columns = self._columns = list(zip(*self.seen, strict=True))
        self.groups = tuple(columns.index(own) if len(set(own)) > _FIXED_VALUES else None for own in columns)

    def _is_news(self, sizes: list[int]) -> bool:
        known = zip(sizes, self.groups, self._columns, strict=False)
        return not self.seen or any(n not in own if first is None else n != sizes[first] for n, first, own in known)

    def rounded_repeats(self, count: int) -> int:
        """How many runs to make in one call, if `count` would suit the data. Each number is a program of its own."""
        if count not in self.repeats and len(self.repeats) < _FIXED_VALUES:
            self.repeats.append(count)
        if count in self.repeats:
            return count
        return count - count % _SMALLEST_STEP or 1 << count.bit_length() - 1

    def add(self, sizes: list[int], runs: int = 1) -> Groups | None:
        """Take in a call. Returns how its sizes are grouped in a shared program, or None for an exact one."""
        if sizes in self.exact:
            return None
        if self.seen and len(sizes) != len(self.groups):  # as when a run of several workers is resumed alone
            self.seen, self.exact = [], []
        if self._is_news(sizes):
            self.seen.append(sizes)
            self._regroup()
        self.lead += runs if sizes == self.leader else -runs
        if self.lead <= 0:
            self.leader, self.lead = sizes, runs
        is_promoted = self.lead > _PROMOTING_RUNS and sizes == self.leader and len(self.exact) < _MOST_EXACT
        if is_promoted or all(first is None for first in self.groups):
            self.exact.append(sizes)
            self.lead = 0
            return None
        return self.groups
