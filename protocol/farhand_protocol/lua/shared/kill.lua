-- Kills one of many jobs: those of a tag, or of a scope that is closed or overdue.
-- In:  job id, the reason, a grace in seconds or '', and its scope or ''.
-- Out: 1 if it still has processes.
local id, reason, grace, scope = unpack(ARGV)
local job, members = Load.job(id), KEY.scope .. scope
local is_unfinished = job and Job.UNFINISHED[job.state]
if scope ~= '' then
  if not (is_unfinished and job.scope == scope) then return call('ZREM', members, id) and nil end
  call('ZADD', members, 0, id)  -- It stays there until it has ended.
end
if not is_unfinished then return nil end
-- That reason tells whoever feeds the job's batch to stop.
if reason == 'killed' and job.shard then reason = 'batch_ended' end
Faults.contain(id, Attempt.kill, job, reason, tonumber(grace))
return job.owner and 1
