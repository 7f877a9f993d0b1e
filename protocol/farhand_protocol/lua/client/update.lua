-- Changes when a job runs.
-- In:  its id, a priority or '', 1 to hold it or 0 to release it or '', its batch's limit or ''.
-- Out: nil for an unknown job; else 'applied', 'ended', 'started' if it is too late to hold it,
--      'session' for a turn that cannot be held, or 'no_batch'.
local job, priority, hold, limit = Load.job(ARGV[1]), tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
if not job then return nil end
if not Job.UNFINISHED[job.state] then return 'ended' end
if limit and not job.batch then return 'no_batch' end
if hold == '1' and (job.session or job.hosts) then return 'session' end
if hold == '1' and job.owner then return 'started' end

local is_changed = priority and priority ~= tonumber(job.priority or 0)
local moves = job.state == 'queued' and (is_changed or hold == '1')
  or job.blocked == 'held' and hold == '0'
if moves then Attempt.detach(job) end
if priority == 0 then Job.unset(job, 'priority') end
if is_changed and priority ~= 0 then Job.save(job, {priority = priority}) end
if hold == '1' then Job.save(job, {held = 1}) end
if hold == '0' then Job.unset(job, 'held') end
if moves then Queue.add(job) end
if job.session then Changes.note('session', job.session) end
if limit then Admission.change_batch_limit(job, limit) end
return 'applied'
