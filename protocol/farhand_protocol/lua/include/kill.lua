-- Ends a job wherever it is.
--#include finish

-- `grace` is in seconds; nil leaves it to the job. Of several kills the shortest grace counts.
local function kill(job, reason, grace, signal)
  if job.owner then return order_kill(job, reason, grace) end
  finish(job, {state = 'killed', reason = reason, signal = signal})
end
