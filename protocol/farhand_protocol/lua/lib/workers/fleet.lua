-- Finds workers without reading all of them. It gives profiles: the fields of a worker's record
-- that only its own renewal changes, and which a script therefore reads once.
local Amounts = require 'scheduling/amounts'
local Effort = require 'scheduling/effort'
local Worker = require 'workers/record'

local Fleet = {}

-- Whoever wants the best worker compares so many. In a fleet of up to this size that is all.
Fleet.SAMPLE = 32
local IDLEST = 16

local profiles, ids, start = {}, nil, tonumber(clock[2])

-- False for a worker that has gone.
function Fleet.profile(id)
  if profiles[id] == nil then
    local stored = call('HMGET', KEY.worker .. id,
      'name', 'queues', 'labels', 'abilities', 'offers', 'disk', 'slots', 'sessions')
    profiles[id] = stored[1] and {id = id, name = stored[1], queues = stored[2], labels = stored[3],
      abilities = stored[4], offers = stored[5], disk = stored[6], slots = stored[7],
      sessions = stored[8]}
    Effort.spend(4)
  end
  return profiles[id]
end

-- Whether it takes jobs now. Also brings its profile's `free` up to date.
function Fleet.is_available(worker)
  local renewed_at, draining, problem, free =
    unpack(call('HMGET', KEY.worker .. worker.id, 'renewed_at', 'draining', 'problem', 'free'))
  worker.free, worker.spare = free, nil
  Effort.spend(1)
  return Worker.is_recent(renewed_at) and not draining and (problem or '') == ''
end

function Fleet.is_large()
  return call('ZCARD', KEY.leases) > Fleet.SAMPLE
end

-- Iterates over the workers that serve this queue, have these labels and offer these amounts.
-- In a large fleet a few of the idlest come first, and then the others from a different one each
-- time, so that those who stop early do not all see the same.
function Fleet.serving(queue, route, needs)
  ids = ids or call('ZRANGE', KEY.leases, 0, -1)
  local first, skipped, seen = {}, 0, {}
  if #ids > Fleet.SAMPLE then
    start = start + Fleet.SAMPLE
    first, skipped = call('ZREVRANGE', KEY.idle .. queue, 0, IDLEST - 1), start
  end
  -- Two quick checks rule out most workers: the route's first label, and the amounts.
  local key, value = (route or ''):match('([^+=]+)=([^+]*)')
  local is_enough = {}  -- By what a worker offers, which many have in common.
  local function suits(worker)
    if key and (worker.label_table or Worker.labels(worker))[key] ~= value then return false end
    local offers = worker.offers
    if is_enough[offers] == nil then
      is_enough[offers] = Amounts.fit(needs or '', Amounts.parse(offers))
    end
    return is_enough[offers] and Worker.serves(worker, queue, route)
  end

  local at = -#first
  return function()
    local from = at
    while at < #ids do
      at = at + 1
      local id = at <= 0 and first[#first + at] or ids[(skipped + at - 1) % #ids + 1]
      local worker = profiles[id] or Fleet.profile(id)
      if worker and suits(worker) and not seen[id] then
        seen[id] = true
        Effort.spend((at - from) / 2)
        return worker
      end
    end
    Effort.spend((at - from) / 2)
  end
end

return Fleet
