-- Says whether some attempts are still a worker's, and stops its sessions that have long been idle.
-- In:  worker id, then a job id and an attempt for each.
-- Out: for each, 'keep', 'drop' (no longer its own), or a kill request as JSON.
local id, verdicts = ARGV[1], {}
for i = 2, #ARGV, 2 do
  local job_id, attempt, verdict = ARGV[i], ARGV[i + 1], 'keep'
  -- Loading a job takes four times as long as this look.
  local owner, number, kill, hosts =
    unpack(redis.pcall('HMGET', KEY.job .. job_id, 'owner', 'attempt', 'kill', 'hosts'))
  if owner ~= id or number ~= attempt or kill or Rq.locate(job_id) ~= 'started' then
    local job = Load.job(job_id)
    if not (job and job.owner == id) then Lease.disown(id, job_id, job) end
    verdict = not Job.is_owned(job, id, attempt) and 'drop'
      or job.kill and cjson.encode({type = 'kill', grace = tonumber(job.kill_grace)}) or 'keep'
  elseif hosts then
    Line.stop_if_done(hosts, id)
  end
  verdicts[#verdicts + 1] = verdict
end
return verdicts
