-- Takes the next step in converting storage format 1 to format 2. Format 1 let two releases share a
-- fleet, and so had routes that kept a job from the older workers or showed it to them.
-- In:  1 if the caller has watched for long enough that any live worker would have renewed.
-- Out: {'workers', then for each {name, when it renewed, ms left of its lease}} while they may be
--      alive; {'begun'}, {'more'} or {'converted'} after a step; else {'format', the stored one}.
local Faults = require 'job/faults'
local Flow = require 'scheduling/flow'
local Job = require 'job/record'
local Lanes = require 'scheduling/lanes'
local Order = require 'scheduling/order'
local Queue = require 'scheduling/queue'
local Rq = require 'job/rq'

local UNDER_WAY, PAGE = '1 to 2', 250
local PROGRESS, OLD_LANES = KEY.format .. ':progress', KEY.format .. ':lanes'
local MARKERS = {['~resources=1'] = true, ['~needs=1'] = true}

-- Without the markers, and without the `+` signs that named a sub-lane. Nil if no label is left.
local function new_route(route)
  local labels = {}
  for label in route:gmatch('[^+]+') do
    if not MARKERS[label] then labels[#labels + 1] = label end
  end
  return labels[1] and table.concat(labels, '+')
end

-- The entry lane that replaces this lane, or nil if the lane stays.
local function new_lane(lane)
  local queue, route = lane:match('^([^@]*)@(.*)$')
  if not route or new_route(route) == route then return nil end
  route = new_route(route)
  return Flow.entry_of(route and queue .. '@' .. route or queue)
end

local function set_or_delete(key, field, value)
  if value then call('HSET', key, field, value) else call('HDEL', key, field) end
end

local function convert_route(key, field)
  local route = call('HGET', key, field)
  if route then set_or_delete(key, field, new_route(route)) end
end

local function convert_job(id)
  local key = KEY.job .. id
  local queue, route, attempt = unpack(call('HMGET', key, 'queue', 'route', 'attempt'))
  convert_route(KEY.turn .. id, 'route')
  local old = queue and route and queue .. '@' .. route
  local new = old and new_lane(old)
  if not new then return end
  set_or_delete(key, 'route', new:match('@(.*)$'))
  if not Rq.exists(id) then return end
  call('HSET', RQ.job .. id, 'origin', QUEUE_PREFIX .. new)
  Rq.add_lane(new)
  for _, name in ipairs({'started', 'finished', 'failed', 'canceled', 'scheduled', 'deferred'}) do
    local registry = RQ[name] .. QUEUE_PREFIX
    local member = name == 'started' and id .. ':' .. attempt or id
    local score = call('ZSCORE', registry .. old, member)
    if score then
      call('ZREM', registry .. old, member)
      call('ZADD', registry .. new, score, member)
    end
  end
end

local function convert_session(name)
  local key = KEY.session .. name
  convert_route(key, 'route')
  convert_route(key, 'old route')
  local cost, ended, turns = unpack(call('HMGET', key, 'cost', 'ended', 'turns'))
  if cost then call('HSETNX', key, 'spent', cost) end
  -- The reason for its last process's end began with the number of turns at that time.
  set_or_delete(key, 'ended', ended and ended:match('^' .. (turns or 0) .. ' (.*)$'))
end

local function queue_again(id, lane)
  local job = Job.read(id)
  if job and job.state == 'queued' then
    local expires_at = job.expires_at
    Queue.add(job)
    if expires_at then Queue.set_timer(job, 'expires_at', expires_at) end
  elseif Rq.exists(id) then  -- RQ's tools have queued it, and no script has seen that yet.
    call('HSET', RQ.job .. id, 'origin', QUEUE_PREFIX .. lane)
    call('RPUSH', RQ.queue .. QUEUE_PREFIX .. lane, id)
    Lanes.open(lane)
  end
end

-- Jobs that were given --front go to the front again, so the last of them must go first.
local function take_next(lane)
  local last = Rq.queued_at(lane, -1)
  if not (last and redis.pcall('HEXISTS', KEY.job .. last, 'front') == 1) then
    return Rq.pop(lane)
  end
  call('LREM', RQ.queue .. QUEUE_PREFIX .. lane, -1, last)
  return last
end

-- Each stage does a page of work from a cursor on. It returns the next cursor, or nil at its end.
local STAGES = {
  function(after)
    local ids = call('ZRANGEBYLEX', KEY.ids, '(' .. after, '+', 'LIMIT', 0, PAGE)
    for _, id in ipairs(ids) do Faults.try(function() convert_job(id) end) end
    return ids[PAGE]
  end,

  function(done)
    done = tonumber(done) or 0
    local names = call('ZRANGE', KEY.sessions, done, done + PAGE - 1)
    for _, name in ipairs(names) do Faults.try(function() convert_session(name) end) end
    return names[PAGE] and done + PAGE
  end,

  function()
    for lane in pairs(Order.all_lanes()) do
      if lane:find('@', 1, true) then call('RPUSH', OLD_LANES, lane) end
    end
  end,

  function()
    for _ = 1, PAGE do
      local lane = call('LINDEX', OLD_LANES, 0)
      if not lane then return nil end
      local id = new_lane(lane) and take_next(lane)
      if id then
        Lanes.close(lane)  -- Or the job would be given this lane again.
        Faults.contain(id, function() queue_again(id, new_lane(lane)) end)
      else
        Order.update(lane)  -- The first release filed no lane.
        if new_lane(lane) then call('ZREM', KEY.aside, lane) end
        Rq.remove_lane_if_unused(lane)
        call('LPOP', OLD_LANES)
      end
    end
    return ''
  end,
}

-- Nil if all of them are dead for certain.
local function list_workers(has_watched)
  local leases, reply, is_any_alive = call('ZRANGE', KEY.leases, 0, -1, 'WITHSCORES'), {'workers'}
  for i = 1, #leases, 2 do
    local name, renewed_at = unpack(call('HMGET', KEY.worker .. leases[i], 'name', 'renewed_at'))
    reply[#reply + 1] = {name or leases[i], tonumber(renewed_at) or 0, leases[i + 1] - now}
    is_any_alive = is_any_alive or not has_watched or leases[i + 1] - now > 0
  end
  return is_any_alive and reply
end

-- The dead workers are left for the usual reaping, which ends their jobs.
local function begin()
  for _, id in ipairs(call('ZRANGE', KEY.leases, 0, -1)) do
    call('HSET', KEY.worker .. id, 'offers', '', 'spared', 1, 'draining', 1)
  end
  -- Nothing runs any more, and the first release did not keep these counts up to date.
  local held_limits = KEY.format:gsub('format$', 'held_limits')
  for _, name in ipairs(call('SMEMBERS', held_limits)) do call('DEL', KEY.holders .. name) end
  call('DEL', held_limits, KEY.shares)
  call('HDEL', KEY.upkeep, 'caught_up_at', 'counted_at')
  call('SET', KEY.format, UNDER_WAY)
  return {'begun'}
end

local function take_step()
  local stage, cursor = unpack(call('HMGET', PROGRESS, 'stage', 'cursor'))
  stage = tonumber(stage) or 1
  cursor = STAGES[stage](cursor or '')
  if cursor or stage < #STAGES then
    call('HSET', PROGRESS, 'stage', cursor and stage or stage + 1, 'cursor', cursor or '')
    return {'more'}
  end
  call('DEL', PROGRESS)
  call('SET', KEY.format, FORMAT_VERSION)
  return {'converted'}
end

ignore_memory_limit()
local format = call('GET', KEY.format)
if format == '1' then return list_workers(ARGV[1] == '1') or begin() end
if format == UNDER_WAY then return take_step() end
return {'format', format or tostring(FORMAT_VERSION)}
