-- Adds an attempt to a job that has ended, and gives it its retries anew.
-- In:  job id, request id, 1 to force it; and for another tree, that archive and RQ's new `data`.
-- Out: nil for an unknown job; else 'applied', 'session', 'unfinished', 'set_aside', 'no_tree',
--      'gone', or 'unconfirmed' if nobody has seen the last attempt's processes end.
Lease.reap()
local job, request_id = Load.job(ARGV[1]), ARGV[2]
if not job then return Gone.read(ARGV[1]) and 'gone' end
if call('HEXISTS', KEY.requests .. job.id, request_id) == 1 then return 'applied' end
if job.session or job.hosts then return 'session' end
if Job.UNFINISHED[job.state] then return 'unfinished' end
if job.set_aside then return 'set_aside' end
if (job.state == 'lost' or job.unconfirmed) and ARGV[3] ~= '1' then return 'unconfirmed' end

local tree, data = ARGV[4], ARGV[5]
if data then
  if not Archives.use(tree) then return 'no_tree' end
  Archives.release(job.tree)
  Job.save(job, {tree = tree})
  Job.add_size(job, Rq.replace_data(job.id, data))
end

Requests.remember(job, 'request', request_id, 'applied')
Job.unset(job, 'retried')
local space = job.workspace and Workspace.read(job.workspace)
if space then Workspace.save(space, {used_at = NOW}) end
Attempt.begin_next(job, 'queued')
for _, parent in ipairs(Admission.parents_of(job)) do
  if Admission.parent_exists(parent) then call('SADD', Rq.dependencies_key(job.id), parent) end
end
Admission.admit(job)
Job.announce(job, true)  -- Whoever still holds the report of its end must drop it.
return 'applied'
