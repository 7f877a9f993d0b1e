-- Messages to workers.

function Inbox.send(worker_id, message)
  call('XADD', KEY.inbox .. worker_id, '*', 'message', message)
end

-- Asks the worker to claim. It also claims whenever it subscribes, so no poke is lost.
function Inbox.poke(worker_id)
  if worker_id then call('PUBLISH', KEY.poke .. worker_id, '') end
end

-- Adds to the list that its next claim goes through. workers/claim.lua names the kinds of entry.
function Inbox.make_ready(worker_id, entry)
  if call('RPUSH', KEY.ready .. worker_id, entry) == 1 then Inbox.poke(worker_id) end
end

-- For the scheduler. The time of a worker's oldest offer shows when it has stopped claiming.
function Inbox.offer(worker_id, entry)
  local name, offered_at = unpack(call('HMGET', KEY.worker .. worker_id, 'name', 'offered_at'))
  if not name then return Changes.note('worker', worker_id) end
  if (offered_at or '') == '' then call('HSET', KEY.worker .. worker_id, 'offered_at', NOW) end
  Inbox.make_ready(worker_id, entry)
end

-- Tells the worker that has this disk that there is something to delete or to save there.
function Inbox.send_chores(disk)
  local worker_id = call('HGET', KEY.disks, disk)
  if worker_id then Inbox.send(worker_id, '{"type":"chores"}') end
end

-- `request` is JSON.
function Inbox.deliver(job, request_id, request)
  Inbox.send(job.owner,
    string.format('{"type":"request","job":%s,"attempt":%d,"id":%s,"request":%s}',
    cjson.encode(job.id), job.attempt, cjson.encode(request_id), request))
end

-- A kill is recorded on the job, where finish, verify and reap all see it. The inbox only hurries.
function Inbox.order_kill(job, reason, grace)
  if grace and job.kill_grace then grace = math.min(grace, job.kill_grace) end
  Job.save(job, {kill = job.kill or reason, kill_grace = grace})
  Inbox.deliver(job, '', cjson.encode({type = 'kill', grace = grace}))
end

-- Wakes the worker of this queue that has the most free slots, and counts one of them as taken.
function Inbox.poke_idlest(queue)
  local idle = KEY.idle .. queue
  while not memo[idle] do
    local worker_id, free = unpack(call('ZPOPMAX', idle))
    memo[idle] = not worker_id
    if worker_id and not Worker.is_silent(worker_id) then
      if free ~= '1' then call('ZADD', idle, free - 1, worker_id) end
      return Inbox.poke(worker_id)
    end
  end
end
