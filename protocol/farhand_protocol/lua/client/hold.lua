-- Renews, moves or releases a reader's hold on a job's output.
-- In:  job id, the hold as JSON, 1 to release it.
-- Out: nothing.
local job, hold, is_release = Job.read(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3] == '1'
if not job then return end

if is_release then
  call('HDEL', KEY.holds .. job.id, hold.id)
else
  Output.set_hold(job, hold)
end
Output.trim_to_limit(job)
if job.starved and job.owner then
  Job.unset(job, 'starved')
  Inbox.send(job.owner, cjson.encode({type = 'room', job = job.id,
    attempt = tonumber(job.attempt)}))
end
