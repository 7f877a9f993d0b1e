-- Where a job that needs no slot waits: in a list that one worker empties at each claim.
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Worker = require 'workers/record'
local Workspace = require 'workspaces/record'

local Slotless = {}

-- The list is its disk's if it has one, so that a claim has only one to look at.
function Slotless.list_of(worker)
  return KEY.slotless .. (worker.disk or worker.id)
end

local function worker_of(job)
  return job and job.owner and Worker.read(job.owner)
end

-- Returns why this record cannot run beside the job that it names, or else completes it.
function Slotless.join(record)
  local other = Job.read(record.beside)
  local worker = worker_of(other)
  if not worker then return {'not_running', other and other.state or 'gone'} end
  if Worker.is_silent(worker.id) then return {'silent_neighbour', worker.name} end
  record.queue, record.workspace = other.queue, other.workspace
end

function Slotless.send(job)
  if job.beside then
    local worker = worker_of(Job.read(job.beside))
    if not worker then return end
    call('RPUSH', Slotless.list_of(worker), job.id)
    return Inbox.send_poke(worker.id)
  end
  local space = job.disk and {disk = job.disk} or Workspace.read(job.workspace) or {}
  if space.disk then call('RPUSH', KEY.slotless .. space.disk, job.id) end
  Workspace.wake(space)
end

return Slotless
