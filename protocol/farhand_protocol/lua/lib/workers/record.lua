-- A worker's record. In Lua it is a table with an `id`.
local Rq = require 'job/rq'

local Worker = {}

-- A live worker renews every second.
local SILENT_AFTER = 3000

function Worker.read(id)
  local worker = read_hash(KEY.worker .. id)
  if not worker then return nil end
  worker.id = id
  if worker.problem == '' then worker.problem = nil end
  return worker
end

-- Saves the fields and values in `...` too.
function Worker.extend_lease(worker, ...)
  call('ZADD', KEY.leases, now + worker.lease, worker.id)
  call('HSET', KEY.worker .. worker.id, 'renewed_at', now, 'spared', 0, ...)
end

function Worker.queues(worker)
  worker.queue_list = worker.queue_list or cjson.decode(worker.queues or '[]')
  return worker.queue_list
end

-- Labels that start with `~` are Farhand's own: the worker's id, and what it can do.
function Worker.labels(worker)
  if not worker.label_table then
    worker.label_table = cjson.decode(worker.labels or '{}')
    worker.label_table['~id'] = worker.id
    worker.label_table['~workspaces'] = worker.disk and '1'
    for name in (worker.abilities or ''):gmatch('%S+') do worker.label_table[name] = '1' end
  end
  return worker.label_table
end

function Worker.has_labels(worker, route)
  for pair in route:gmatch('[^+]+') do
    local key, value = pair:match('^([^=]*)=(.*)$')
    if not key or Worker.labels(worker)[key] ~= value then return false end
  end
  return true
end

function Worker.serves(worker, queue, route)
  for _, served in ipairs(Worker.queues(worker)) do
    if served == queue then return Worker.has_labels(worker, route or '') end
  end
  return false
end

function Worker.takes_jobs(worker)
  return not (worker.draining or worker.problem or Worker.is_silent(worker.id))
end

function Worker.is_recent(renewed_at)
  return renewed_at and now - renewed_at <= SILENT_AFTER
end

function Worker.is_silent(worker_id)
  return not Worker.is_recent(call('HGET', KEY.worker .. worker_id, 'renewed_at'))
end

function Worker.state(worker)
  if worker.draining then return 'draining' end
  if worker.problem then return 'unhealthy' end
  if Rq.is_suspended() then return 'suspended' end
  local idle_sessions = call('ZCOUNT', KEY.hosted .. worker.id, 0, '(+inf')
  return call('SCARD', KEY.owned .. worker.id) > idle_sessions and 'busy' or 'idle'
end

return Worker
