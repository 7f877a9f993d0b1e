-- Renews, moves or releases a reader's hold on a job's output.
-- In:  job id, the hold as JSON, 1 to release it.
-- Out: nothing.
--#include output
--#include inbox

local job, hold = read_job(ARGV[1]), cjson.decode(ARGV[2])
if not job then return end

ignore_memory_limit()
if ARGV[3] == '1' then
  call('HDEL', KEY.holds .. job.id, hold.id)
else
  set_hold(job, hold)
end
trim_to_limit(job)
if job.starved then
  unset(job, 'starved')
  send(job.owner, cjson.encode({type = 'room', job = job.id, attempt = tonumber(job.attempt)}))
end
