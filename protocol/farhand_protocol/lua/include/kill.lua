-- A kill is recorded on the job, where finish, renew and reap all see it. The inbox only hurries.
--#include finish
--#include inbox

-- `grace` is in seconds; nil leaves it to the job. Of several kills the shortest grace counts.
local function kill(job, reason, grace, signal)
  if not job.owner then
    return finish(job, {state = 'killed', reason = reason, signal = signal})
  end
  if grace and job.kill_grace then grace = math.min(grace, job.kill_grace) end
  save(job, {kill = job.kill or reason, kill_grace = grace})
  deliver(job, '', cjson.encode({type = 'kill', grace = grace}))
end
