-- Messages to workers.
--#include job

local function send(worker_id, message)
  call('XADD', KEY.inbox .. worker_id, '*', 'message', message)
end

-- `request` is JSON.
local function deliver(job, request_id, request)
  send(job.owner, string.format('{"type":"request","job":%s,"attempt":%d,"id":%s,"request":%s}',
    cjson.encode(job.id), job.attempt, cjson.encode(request_id), request))
end

-- A kill is recorded on the job, where finish, renew and reap all see it. The inbox only hurries.
local function order_kill(job, reason, grace)
  if grace and job.kill_grace then grace = math.min(grace, job.kill_grace) end
  save(job, {kill = job.kill or reason, kill_grace = grace})
  deliver(job, '', cjson.encode({type = 'kill', grace = grace}))
end

-- A live worker renews every second.
local SILENT_AFTER = 3000

local function is_silent(worker_id)
  local renewed_at = call('HGET', KEY.worker .. worker_id, 'renewed_at')
  return not renewed_at or now - renewed_at > SILENT_AFTER
end

-- Wakes the worker of this lane that has the most free slots, and counts one of them as taken.
local function poke(lane)
  local idle = KEY.idle .. lane
  while true do
    local worker_id, free = unpack(call('ZREVRANGE', idle, 0, 0, 'WITHSCORES'))
    if not worker_id then return end
    local silent = is_silent(worker_id)
    if silent or tonumber(free) <= 1 then
      call('ZREM', idle, worker_id)
    else
      call('ZINCRBY', idle, -1, worker_id)
    end
    if not silent then return send(worker_id, '{"type":"poke"}') end
  end
end
