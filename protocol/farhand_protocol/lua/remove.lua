-- Deletes a job that has ended.
-- In:  job id.
-- Out: nil if it is gone, else the state that keeps it.
--#include lease

reap()
run_timers()  -- Its dependants must learn how it ended.
local job = load_job(ARGV[1])
if not job then return nil end
if UNFINISHED[job.state] then return job.state end
ignore_memory_limit()
forget(job)
