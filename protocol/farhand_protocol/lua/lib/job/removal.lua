-- Deletes a job. A worker that still runs it learns so when it next renews.
local Admission = require 'scheduling/admission'
local Archives = require 'storage/archives'
local Attempt = require 'job/attempt'
local Gone = require 'job/gone'
local Job = require 'job/record'
local Line = require 'sessions/line'
local Requests = require 'job/requests'
local Rq = require 'job/rq'
local Usage = require 'storage/usage'

local Removal = {}

-- With a `cause`, which job/gone.lua lists, the user did not ask for it and the outcome may stay.
function Removal.forget(job, cause, ended_at)
  local id = job.id
  Attempt.detach(job)
  Admission.leave_batch(job)
  Admission.wake_dependants(job, true)
  Job.leave_scope(job)
  Archives.release(job.tree)
  Archives.release(job.files)
  for _, key in ipairs(Job.index_keys(job)) do call('ZREM', key, id) end
  for _, key in ipairs({KEY.ids, KEY.ended, KEY.state .. job.state}) do call('ZREM', key, id) end
  if job.files then call('ZREM', KEY.unfetched, id) end
  if job.adopted then Gone.forget(id) end  -- Users of RQ choose ids, and may use one again.
  local remembered = cause and Gone.remember(job, cause, ended_at)
  if cause ~= 'evicted' then Job.free_names(job) end
  if not remembered then Archives.discard_kept(job) end
  call('DEL', KEY.job .. id, KEY.events .. id, KEY.tail .. id, KEY.beats .. id, KEY.holds .. id,
    KEY.input .. id, KEY.turn .. id)
  Rq.delete(job)
  Requests.forget(id)
  for attempt = job.oldest_tail or job.attempt, job.attempt - 1 do
    call('DEL', Job.earlier_tail(job, attempt))
  end
  Usage.subtract(job.size)
  if Job.UNFINISHED[job.state] and (job.session or job.hosts) then Line.leave(job) end
  Job.announce(job, true)
end

return Removal
