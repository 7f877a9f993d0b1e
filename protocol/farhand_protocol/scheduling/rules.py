"""The rules that a script must apply in the same step as a write. Lua has each as `RULE.<name>`."""

from farhand_protocol.model.units import KIB, MIB

# Retries. A backoff is from half to all of a time in milliseconds, which doubles with each retry.
RETRIED = {"failed", "timed_out", "lost"}
NEVER_RETRIED = {"bad_spec", "bad_record", "bad_workspace", "collect_failed"}
FIRST_BACKOFF, LONGEST_BACKOFF = 1000, 60_000
# After one of these reasons or exit codes, a retry waits for another worker.
LACKS_SOMETHING = {"not_found", "cannot_execute", "bad_cwd", "126", "127"}

# Sessions. A turn that ends for one of these reasons has not reached its session's process.
NEVER_BEGAN = {"not_found", "cannot_execute", "bad_cwd", "bad_spec", "bad_workspace"}
NEVER_BEGAN |= {"no_sandbox", "no_user", "no_secret", "session_gone"}
REMEMBERED_TURNS = 1000

# A job that claims refuse so many times in a row is failed. Chance refusals are few, or further
# apart than this many milliseconds.
MOST_REFUSALS, IN_A_ROW = 50, 2000

# A workspace's jobs are indexed as if they had this tag. The key of a user's tag cannot hold a `=`.
WORKSPACE_TAG = "=workspace"

# Times, in milliseconds.
SILENT_AFTER = 3000  # A live worker sends a heartbeat every second.
SLOT_KEPT_FOR = 250  # A slot that has just come free is the scheduler's to fill.
UPLOAD_EXPIRY = 60_000
KEEP_SESSIONS = 90 * 86_400_000  # With a store, a session and its turns stay at least this long.

# What happens as Farhand's data grows, by shares of its budget.
DEFAULT_MOST = 1024 * MIB
CROWDED = 0.9  # Old jobs are evicted, so that running jobs' tails seldom have to shrink.
FULL_FOR_COLLECTED = 0.97  # Collected files are refused.
TIGHT = 1.03  # Tails are at their smallest, so heads, readers' windows and unread input shrink.
FULL_FOR_FILES = 1.05  # Uploads are refused before jobs are, so that they cannot shut jobs out.
FULL = 1.1  # Submits are refused.
SMALLEST_TAIL = SMALLEST_WINDOW = 64 * KIB
# With a store, less output than this stays in Redis, where an archive of it would cost as much.
WORTH_MOVING = 4 * KIB

# How many entries a job's stream keeps of its tail, and of its heartbeats.
MOST_TAIL_ENTRIES, MOST_BEATS = 250_000, 360
