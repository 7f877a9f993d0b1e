-- Ends an attempt with the outcome that its worker saw.
-- In:  job id, worker id, attempt, the outcome as JSON, then a last batch (see `store_batch`).
--      A full Redis refuses it only if that batch has entries.
-- Out: nothing. An attempt that is not this worker's, or has ended, is left alone.
--#include load
--#include output

local job = load_job(ARGV[1])
if not is_owned(job, ARGV[2], ARGV[3]) then return end

if #ARGV < 10 then ignore_memory_limit() end
store_batch(job, 5)
ignore_memory_limit()
trim_to_limit(job)

local outcome, counters = cjson.decode(ARGV[4]), RQ.worker .. job.owner
call('HINCRBY', counters,
  outcome.state == 'succeeded' and 'successful_job_count' or 'failed_job_count', 1)
call('HINCRBYFLOAT', counters, 'total_working_time', math.max(now - job.started_at, 0) / 1000)
finish(job, outcome)
