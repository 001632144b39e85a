"""Limits far beyond any real run, so that a slip of the keyboard is refused before it is tried.

They hold on every machine, and for `plan` and --dry-run too.
"""

from megazero.config.values import NON_NEGATIVE, POSITIVE, SIZE, at_most, number

MAX_RANKS = 2**20
MAX_BATCH = 2**24
MAX_PARAMETERS = 10**14
MAX_SAMPLES = 10**12
LONGEST_WAIT_MINUTES = 10**7  # 19 years. Clocks count nanoseconds in 64 bits.

RANKS = at_most(MAX_RANKS, SIZE)
BATCH = at_most(MAX_BATCH, SIZE)
LAYERS = at_most(10_000, SIZE)
WIDTH = at_most(2**18, SIZE)
MLP_WIDTH = at_most(2**22, SIZE)
EXPERTS = at_most(2**16, SIZE)
VOCABULARY = at_most(2**31 - 1, SIZE)  # Datasets store tokens in 32 bits.
SEQUENCE = at_most(2**27, SIZE)
ITERATIONS = at_most(10**10, SIZE)
VOCABULARY_MULTIPLE = at_most(2**24, SIZE)
TIMEOUT_MINUTES = at_most(10**12, POSITIVE)  # About the most that a timedelta holds.
# Kernels take these as fp32, some of them inverted, and after Adam's bias correction.
FACTOR = at_most(1e38, NON_NEGATIVE)
DIVISOR = at_most(1e38, POSITIVE)
FIXED_SCALE = number("0, or a number from 1e-38 to 3e38", lambda x: not x or 1e-38 <= x <= 3e38)
