-- Reads jobs for a client, after reaping expired leases and obeying timers.
local Attempt = require 'job/attempt'
local Faults = require 'job/faults'
local Gone = require 'job/gone'
local Lease = require 'workers/lease'
local Load = require 'job/load'
local Rq = require 'job/rq'

local Statuses = {}

-- It stops after the record that takes the reply past `most_bytes`.
function Statuses.read(ids, most_bytes)
  Lease.reap()
  Load.due_jobs()
  local statuses, bytes = {}, 0
  for i, id in ipairs(ids) do
    local job = Load.job(id)
    if job and job.state == 'queued' and not Rq.has_queue(Rq.lane_of(job)) then
      ignore_memory_limit()
      Faults.contain(id, function()
        Attempt.finish(job, {state = 'lost', reason = 'record_lost',
          message = 'it was taken off its queue, or Redis evicted the queue'})
      end)
    end
    job = job or Gone.read(id)
    statuses[i] = false
    if job then
      statuses[i] = {cjson.encode(job), not job.command and Rq.data(id) or ''}
      bytes = bytes + #statuses[i][1] + #statuses[i][2]
      if bytes > most_bytes then break end
    end
  end
  return statuses
end

return Statuses
