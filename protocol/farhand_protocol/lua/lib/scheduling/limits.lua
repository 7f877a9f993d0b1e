-- Fleet-wide limits on how many jobs run at once. A running job holds a unit of each that it names.
-- Workers that were refused one wait in line for it, or the one whose job has just ended would
-- always take the unit back.
local Inbox = require 'workers/inbox'
local Worker = require 'workers/record'

local Limits = {}

local function names_in(text)
  return (text or ''):gmatch('[^,]+')
end

-- A limit that has been removed holds nothing back.
local function free_units(name)
  local most = tonumber(call('HGET', KEY.limits, name)) or math.huge
  return most - call('SCARD', KEY.holders .. name)
end

function Limits.have_room(names)
  for name in names_in(names) do
    if free_units(name) <= 0 then return false end
  end
  return true
end

function Limits.is_among(name, names)
  return (',' .. names .. ','):find(',' .. name .. ',', 1, true) ~= nil
end

-- Whether the worker keeps a unit for the job that it holds room for.
local function keeps(worker, name)
  return worker.held and Limits.is_among(name, worker.held.shape.limits)
end

function Limits.allow(worker, names, is_for_held_room)
  for name in names_in(names) do
    local free, line = free_units(name), KEY.waiters .. name
    if keeps(worker, name) and not is_for_held_room then free = free - 1 end
    if free <= 0 or free <= (call('ZRANK', line, worker.id) or call('ZCARD', line)) then
      worker.refused = worker.refused or {}
      worker.refused[name] = true
      return false
    end
  end
  return true
end

-- Pokes those whose turn has come, other than the worker `except`.
function Limits.pass_on(name, except)
  local free = math.min(free_units(name), 16)
  for _, id in ipairs(free > 0 and call('ZRANGE', KEY.waiters .. name, 0, free - 1) or {}) do
    if id ~= except then Inbox.send_poke(id) end
  end
end

function Limits.take(job, worker)
  for name in names_in(job.limits) do
    call('SADD', KEY.holders .. name, job.id)
    if not keeps(worker, name) then call('ZREM', KEY.waiters .. name, worker.id) end
  end
end

function Limits.give_back(job)
  for name in names_in(job.limits) do
    call('SREM', KEY.holders .. name, job.id)
    -- A worker claims anyway when a slot comes free, but a turn has none.
    Limits.pass_on(name, not job.session and job.owner)
  end
end

-- After a claim: the worker is in line for just those limits that it was refused or keeps.
function Limits.update_lines(worker)
  local refused, names = worker.refused or {}, {}
  for name in names_in(worker.held and worker.held.shape.limits) do refused[name] = true end
  for name in names_in(worker.waits_for) do
    if not refused[name] then
      call('ZREM', KEY.waiters .. name, worker.id)
      Limits.pass_on(name)
    end
  end
  for name in pairs(refused) do
    local last = call('ZRANGE', KEY.waiters .. name, -1, -1, 'WITHSCORES')[2] or 0
    call('ZADD', KEY.waiters .. name, 'NX', last + 1, worker.id)
    names[#names + 1] = name
  end
  call('HSET', KEY.worker .. worker.id, 'waits_for', table.concat(names, ','))
end

function Limits.set(name, most)
  if call('HGET', KEY.limits, name) == tostring(most) then return end
  call('HSET', KEY.limits, name, most)
  Limits.pass_on(name)
end

-- For a running job whose record is lost or damaged, and so cannot say which limits it holds.
function Limits.give_back_any(job_id)
  for name in pairs(read_hash(KEY.limits) or {}) do call('SREM', KEY.holders .. name, job_id) end
end

-- A worker that has died must not keep its place in a line.
function Limits.drop_silent_waiters()
  for name in pairs(read_hash(KEY.limits) or {}) do
    for _, id in ipairs(call('ZRANGE', KEY.waiters .. name, 0, -1)) do
      if Worker.is_silent(id) then call('ZREM', KEY.waiters .. name, id) end
    end
  end
end

return Limits
