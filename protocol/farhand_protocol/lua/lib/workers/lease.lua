-- Workers' leases, and what happens when one runs out.

local MOST_LOST, SILENCE = 40, 3000

-- Ends a job that Redis has as this worker's, and whose outcome will never come.
function Lease.lose(worker_id, job_id, reason, message)
  local job = Load.job(job_id)
  if job and job.owner == worker_id then
    -- Only the keeper of a job with retries left has killed it by now.
    local unconfirmed = reason == 'worker_lost' and (job.retries or '0') == (job.retried or '0')
    Faults.contain(job_id, Attempt.finish, job,
      {state = 'lost', reason = reason, message = message, unconfirmed = unconfirmed and 1 or nil})
  end
  Lease.disown(worker_id, job_id, job)
end

-- For a job that its worker no longer runs. If its record was lost, nothing else has detached it.
function Lease.disown(worker_id, job_id, job)
  if call('HDEL', KEY.owned .. worker_id, job_id) == 0 then return end
  if not (job and job.owner and job.owner ~= worker_id) then Limits.give_back(job_id) end
  Changes.note('worker', worker_id)
end

-- For a worker whose record is lost or spoilt. Its workspaces move only once its disk is free.
local function find_disk(id)
  for disk, holder in pairs(read_hash(KEY.disks) or {}) do
    if holder == id then return disk end
  end
end

-- Returns true if it has more jobs than one call may end.
function Lease.remove_worker(id, message)
  for _, job_id in ipairs(call('HRANDFIELD', KEY.owned .. id, MOST_LOST)) do
    Lease.lose(id, job_id, 'worker_lost', message)
  end
  if call('EXISTS', KEY.owned .. id) == 1 then return true end
  local worker = select(2, Faults.try(Worker.read, id)) or {queues = {}, disk = find_disk(id)}
  for _, queue in ipairs(worker.queues) do call('ZREM', KEY.idle .. queue, id) end
  if worker.disk and call('HGET', KEY.disks, worker.disk) == id then
    call('HDEL', KEY.disks, worker.disk)
    if call('EXISTS', KEY.on_disk .. worker.disk) == 1 then
      call('HSET', KEY.disks_seen, worker.disk, call('HGET', KEY.worker .. id, 'renewed_at') or NOW)
    end
  end
  if (call('GET', KEY.scheduler) or ''):match('^%S*') == id then call('DEL', KEY.scheduler) end
  Rq.unregister_worker(id, worker.queues)
  call('ZREM', KEY.leases, id)
  call('DEL', KEY.worker .. id)
  for _, key in ipairs(call('ZRANGE', KEY.hosted .. id, 0, -1)) do Line.advance(key) end
  call('DEL', KEY.inbox .. id, KEY.hosted .. id, KEY.ready .. id, KEY.slotless .. id)
  Changes.note('worker', id)
  Changes.wake_scheduler()
end

-- When nobody has reached Redis for a while, the fault may be Redis's. Each lease then gets one
-- fresh term, but no second one, or a dead worker that is seldom looked at would live for ever.
-- After a silence too short for this, a worker has about half of its lease left to reconnect.
local function spare_leases(silence)
  local latest = silence > SILENCE and '+inf' or now + 3 * silence
  for _, id in ipairs(call('ZRANGEBYSCORE', KEY.leases, '-inf', latest)) do
    local lease, spared = unpack(call('HMGET', KEY.worker .. id, 'lease', 'spared'))
    if spared == '0' and silence > math.min(SILENCE, (tonumber(lease) or math.huge) / 3) then
      call('ZADD', KEY.leases, now + (tonumber(lease) or 0), id)
      call('HSET', KEY.worker .. id, 'spared', '1')
    end
  end
end

function Lease.note_contact()
  local silence = now - (call('HGET', KEY.contact, 'last') or now - SILENCE - 1)
  -- Most calls stop here, and so cost no write to disk.
  if silence >= 0 and silence < 250 then return end
  call('HSET', KEY.contact, 'last', NOW)
  if silence > SILENCE then call('HSET', KEY.contact, 'since', NOW) end
  if silence > 500 then spare_leases(silence) end
end

-- Removes one worker whose lease has run out. Returns whether there was one.
function Lease.reap()
  if call('EXISTS', KEY.leases) == 0 then return false end
  Lease.note_contact()
  local id = call('ZRANGEBYSCORE', KEY.leases, '-inf', NOW, 'LIMIT', '0', '1')[1]
  if id then Lease.remove_worker(id, 'its worker stopped answering, so the outcome is unknown') end
  return id ~= nil
end
