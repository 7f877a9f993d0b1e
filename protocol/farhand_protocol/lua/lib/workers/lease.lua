-- Workers' leases, and what happens when one runs out.
local Attempt = require 'job/attempt'
local Faults = require 'job/faults'
local Job = require 'job/record'
local Lanes = require 'scheduling/lanes'
local Limits = require 'scheduling/limits'
local Line = require 'sessions/line'
local Load = require 'job/load'
local Rq = require 'job/rq'

local Lease = {}

local MOST_LOST = 100
local SILENT = 'its worker stopped answering, so the outcome is unknown'

local function lose(worker_id, job_id, message)
  local job = Load.job(job_id)
  if job and job.owner == worker_id then
    -- Only the keeper of a job with retries left has killed it by now.
    Faults.contain(job_id, function()
      Attempt.finish(job, {state = 'lost', reason = 'worker_lost', message = message,
        unconfirmed = Job.retries_left(job) <= 0 and 1 or nil})
    end)
  elseif not (job and job.owner) then
    Limits.give_back_any(job_id)
  end
end

function Lease.remove_worker(id, message)
  call('HSET', KEY.worker .. id, 'draining', 1)  -- So that no session is given to it meanwhile.
  for _, job_id in ipairs(call('SMEMBERS', KEY.owned .. id)) do lose(id, job_id, message) end
  for _, key in ipairs(call('ZRANGE', KEY.hosted .. id, 0, -1)) do Line.advance(key) end
  for _, lane in ipairs(cjson.decode(call('HGET', KEY.worker .. id, 'lanes') or '[]')) do
    Lanes.leave(id, lane)
  end
  local disk = call('HGET', KEY.worker .. id, 'disk')
  if disk and call('HGET', KEY.disks, disk) == id then call('HDEL', KEY.disks, disk) end
  call('DEL', KEY.slotless .. id)
  Rq.unregister_worker(id)
  call('ZREM', KEY.leases, id)
  call('DEL', KEY.worker .. id, KEY.owned .. id, KEY.inbox .. id, KEY.hosted .. id,
    KEY.ready .. id)
end

local SILENCE = 3000

-- When nobody has reached Redis for a while, the fault may be Redis's. Each lease then gets one
-- fresh term, but no second one, or a dead worker that is seldom looked at would live for ever.
-- After a silence too short for this, a worker has about half of its lease left to reconnect.
local function spare_leases(silence)
  for _, id in ipairs(call('ZRANGE', KEY.leases, 0, -1)) do
    local lease, spared = unpack(call('HMGET', KEY.worker .. id, 'lease', 'spared'))
    if spared == '0' and silence > math.min(SILENCE, lease / 3) then
      call('ZADD', KEY.leases, now + lease, id)
      call('HSET', KEY.worker .. id, 'spared', 1)
    end
  end
end

local function note_contact()
  local silence = now - (call('HGET', KEY.contact, 'last') or now - SILENCE - 1)
  -- Most calls stop here, and so cost no write to disk.
  if silence >= 0 and silence < 250 then return end
  ignore_memory_limit()
  call('HSET', KEY.contact, 'last', now)
  if silence > SILENCE then call('HSET', KEY.contact, 'since', now) end
  if silence > 500 then spare_leases(silence) end
end

-- Ends a page of the jobs of a worker that has many, but none of its sessions, which would be
-- given back to it. Returns whether the page was full.
local function lose_some(id)
  local count = 0
  for _, job_id in ipairs(call('SMEMBERS', KEY.owned .. id)) do
    local job = redis.pcall('HMGET', KEY.job .. job_id, 'session', 'hosts')
    if not (job[1] or job[2]) then
      lose(id, job_id, SILENT)
      call('SREM', KEY.owned .. id, job_id)
      count = count + 1
      if count == MOST_LOST then return true end
    end
  end
  return false
end

function Lease.reap()
  if call('EXISTS', KEY.leases) == 0 then return end
  note_contact()
  local lost = 0
  for _, id in ipairs(call('ZRANGEBYSCORE', KEY.leases, '-inf', now, 'LIMIT', 0, 4)) do
    if lost >= MOST_LOST then return end
    ignore_memory_limit()
    local count = call('SCARD', KEY.owned .. id)
    if count > MOST_LOST and lose_some(id) then return call('HSET', KEY.upkeep, 'reaping', id) end
    Lease.remove_worker(id, SILENT)
    lost = lost + count
  end
end

-- Goes on with a worker whose jobs were too many for one script. Returns whether there was one.
function Lease.reap_more()
  local id = call('HGET', KEY.upkeep, 'reaping')
  if not id then return false end
  call('HDEL', KEY.upkeep, 'reaping')
  if tonumber(call('ZSCORE', KEY.leases, id) or math.huge) <= now then Lease.reap() end
  return true
end

return Lease
