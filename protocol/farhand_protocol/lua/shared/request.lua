-- Stores a control request and delivers it. Sending it again only asks what became of it.
-- In:  job id, request id, the request as JSON.
-- Out: nil for an unknown job; else 'pending', 'applied', 'ended', 'not_started', or the worker's
--      answer: a probe, or its reason to refuse.
local ENDS_A_QUEUED_JOB = {SIGINT = 1, SIGTERM = 1, SIGHUP = 1, SIGQUIT = 1, SIGKILL = 1}

Lease.reap()
local job, request_id, request = Load.job(ARGV[1]), ARGV[2], cjson.decode(ARGV[3])
if not job then return nil end

local known = call('HGET', KEY.requests .. job.id, request_id)
-- While a request is pending, the attempt that it names is stored in place of an answer.
if tonumber(known) then
  return job.owner and tonumber(known) == tonumber(job.attempt) and 'pending' or 'ended'
end
-- A probe is large, and taking another does no harm.
if known and request.type == 'examine' then
  call('HDEL', KEY.requests .. job.id, request_id)
  call('ZREM', Requests.recent_key(job.id, 'probe'), request_id)
end
if known then return known end
if not Job.UNFINISHED[job.state] then return 'ended' end

local answer = 'applied'
if request.type == 'kill' then
  Faults.contain(job.id, Attempt.kill, job, 'killed', tonumber(request.grace))
elseif job.owner then
  Inbox.deliver(job, request_id, ARGV[3])
  answer = 'pending'
elseif ENDS_A_QUEUED_JOB[request.signal] then
  Faults.contain(job.id, Attempt.kill, job, 'killed', nil, request.signal)
else
  return 'not_started'
end
local kind = request.type == 'examine' and 'probe' or 'request'
Requests.remember(job, kind, request_id, answer == 'pending' and job.attempt or answer)
return answer
