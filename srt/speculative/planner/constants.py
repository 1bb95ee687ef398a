"""The planner's constants, and where each comes from.

A *margin* was set by hand, against the simulated machines of the planner's tests.
"""

# The largest trees

MAX_DRAFTS = 47  # with the root, the most rows that a CPU replays as a tape
MAX_BATCH_DRAFTS = 512  # by then a row is paid for in full, on any device
MAX_STEPS = 10  # of a draft model, and so how far its forecasts go
TOPKS = (1, 2, 4)  # the widths that it offers; few widths make few tapes
# The steps and topk that a GPU captures, and so offers. Each takes time at launch, for each size
# of batch. Wide trees are for batches whose leaves take one pass of a product over the weights.
WIDE_GRAPHS, MAX_WIDE_LEAVES = ((1, 4), (2, 4), (3, 4), (5, 4), (8, 4)), 32
NARROW_GRAPHS = ((1, 4), (2, 2), (3, 1))
SHORT_BLOCKS = (3, 7)  # the steps that a block drafter offers beside its own, for larger batches

# Margins on what drafts must promise

# Estimates are rough, so a close call goes to doing less. A batch ends with its unluckiest request,
# which pays for everyone's rows, and the larger the batch the further that one is from the mean.
GAIN_PER_REQUEST, MAX_DEMANDED_GAIN = 0.03, 0.4
MIN_PROB = 0.02  # even a free row takes time to draft
MAX_PREFILL_COST = 1.5  # of a pass over decoding alone; beyond it every row is paid for in full

# Exploring

# Of plain decoding's time: the most that speculation may spend with no return. "Never slower" means
# 3%, and the rest is left for what the worker cannot time, such as the scheduler's spare slots.
EXPLORING_BUDGET = 0.015
# The others are margins.
LONG_SHOT_SHARE = 0.25  # of the budget: for a drafter's offers that lose, and again for trials
MAX_OFFER_COST = 0.25  # of a round. Any more is a stall, which must not earn a drafter a long rest
MAX_TRIAL_COST = 1.5  # of a trial on the cheapest request alone
TRUSTED_ROUNDS = 16  # whose promised savings may be overdrawn, lest bad luck stop a good draft
# Of a round, for a batch's catch-up that the funds do not cover. Less could be the trials' luck.
MIN_SAVING_TO_BORROW = 0.2
MAX_BANKED_ROUNDS = 16  # of plain decoding, so that a good hour does not pay for a bad one

# Margins on the length of answers, in tokens

FIRST_ANSWER, MIN_TOKENS_LEFT = 128, 8  # the first is assumed until an answer has ended
ANSWERS_REMEMBERED = 32

# The cost model, in logarithms: 0.1 is about 10%

# Costs are linear between these, and between the backend's tile heights.
KNOT_ROWS = (1, 8, 16, 24, 32, 48, 64, 128, 512, 1 << 20)
EXPERT_KNOT_ROWS = (2, 3, 4)  # with experts the first rows cost the most, since few share any
TIMING_NOISE = 0.08  # of one pass
DOUBT_MEASURED, DOUBT_GUESSED, DOUBT_SHARED = 0.1, 0.4, 0.5  # of the costs at launch
DRIFT_OWN, DRIFT_SHARED = 0.005, 0.03  # in a round; a busy machine slows every pass at once
MAX_SURPRISE = 0.4  # upwards, where compiling and page faults lie
COST_FADING = 1e-4  # of what was learned of single terms, in a round

# Margins on the cache, which must not outweigh for long what a launch finds out itself

ROUNDS_BETWEEN_SAVES, MIN_ROUNDS_TO_SAVE = 1000, 16  # under load; and when the last request ends
MAX_KEPT_TRIALS = 300  # of one calibration
PASSES_TO_KNOW_A_COST = 10  # after which a term counts as much as the next launch's own timing
MAX_KEPT_FACTOR = 0.5  # on a term, as a logarithm
