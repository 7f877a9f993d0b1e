-- A lane is one RQ queue. A job's entry lane is `default`, or `default@gpu=a100+os=linux` if it
-- asks for labels. While jobs of several flows wait, all flows but one get a sub-lane, such as
-- `default@~lane=7`. A job's `route` names its sub-lane only while it is queued.
local Effort = require 'scheduling/effort'
local Fleet = require 'workers/fleet'
local Flow = require 'scheduling/flow'
local Job = require 'job/record'
local Rq = require 'job/rq'
local Worker = require 'workers/record'

local Lanes = {}

-- Further sub-lanes stay off RQ's list of queues, which some scripts read whole.
local MOST_LISTED = 1000
-- A worker is poked for so many routed lanes. It finds the jobs of any others within a second.
local MOST_POKED = 32
-- While RQ lists more than these, a worker reads the list the more seldom the longer it is.
local FEW_LISTED, PAUSE_FOR_EACH, LONGEST_PAUSE = 32, 30, 60000

local function stored_lanes(worker)
  return cjson.decode(worker.lanes or '[]')
end

function Lanes.leave(worker_id, lane)
  call('ZREM', KEY.idle .. lane, worker_id)
  Rq.leave_lane(worker_id, lane)
end

local function is_routed_to(worker, queue, lane)
  return lane:sub(1, #queue + 1) == queue .. '@' and Worker.has_labels(worker, lane:sub(#queue + 2))
end

-- Stores and returns the entry lanes for which a worker is poked.
function Lanes.assign(worker, lanes)
  local assigned, kept = {}, {}
  local function add(lane)
    assigned[#assigned + 1], kept[lane] = lane, true
  end
  for _, queue in ipairs(Worker.queues(worker)) do
    -- The queue and the first label rule out most lanes, and many have those in common.
    local may_serve = {}
    for _, lane in ipairs(lanes) do
      if #assigned >= MOST_POKED then break end
      local start = lane:sub(1, (lane:find('+', #queue + 1, true) or 0) - 1)
      if may_serve[start] == nil then may_serve[start] = is_routed_to(worker, queue, start) end
      if may_serve[start] and not kept[lane] and is_routed_to(worker, queue, lane) then
        add(lane)
      end
    end
    add(queue)
  end
  for _, lane in ipairs(stored_lanes(worker)) do
    if not kept[lane] then Lanes.leave(worker.id, lane) end
  end
  worker.lanes = cjson.encode(assigned)
  call('HSET', KEY.worker .. worker.id, 'lanes', worker.lanes)
  return assigned
end

-- For a renewal: the worker's lanes, which it may have gained or lost without being told.
function Lanes.refresh(worker, has_new_abilities)
  local count = Rq.count_lanes()
  local pause = count > FEW_LISTED and math.min(count * PAUSE_FOR_EACH, LONGEST_PAUSE) or 0
  if math.abs(now - (worker.assigned_at or 0)) < pause and not has_new_abilities then
    return stored_lanes(worker)
  end
  if pause > 0 then call('HSET', KEY.worker .. worker.id, 'assigned_at', now) end
  return Lanes.assign(worker, Rq.lanes())
end

local function tell(worker, queue, lane)
  worker.lanes = call('HGET', KEY.worker .. worker.id, 'lanes')
  local lanes = stored_lanes(worker)
  -- A worker without lanes is about to be given all, or has just been removed.
  if not worker.lanes or #lanes >= MOST_POKED then return end
  table.insert(lanes, lane)
  Lanes.assign(worker, lanes)
  Effort.spend(5 + #lanes)
  local free = call('ZSCORE', KEY.idle .. queue, worker.id)
  if free then call('ZADD', KEY.idle .. lane, free, worker.id) end
end

-- Tells some of a new lane's workers, the idlest first. The others learn of it when they renew.
function Lanes.open(lane)
  local queue, route = lane:match('^(.-)@(.*)$')
  if not (Rq.add_lane(lane) and route) then return end
  local told = 0
  for worker in Fleet.serving(queue, route) do
    tell(worker, queue, lane)
    told = told + 1
    if told == Fleet.SAMPLE or Effort.is_used_up() then return end
  end
end

local function last_flow(entry)
  local job = Rq.last_pushed(entry)
  if job then return Flow.of(job, entry) end
  local id = Rq.queued_at(entry, -1)
  return id and Flow.read(id, entry)
end

-- The lane in which the job should wait.
function Lanes.choose(job, entry)
  local flow = Flow.of(job, entry)
  local lane = recall('HGET', KEY.flows, flow)
  if lane then return lane end
  if not (job.needs or job.limits or job.workspace or job.priority or job.avoid)
      and (last_flow(entry) or flow) == flow then
    return entry
  end
  lane = entry .. (entry:find('@', 1, true) and '+' or '@')
    .. '~lane=' .. call('INCR', KEY.lane_number)
  if Rq.count_lanes() < MOST_LISTED then Rq.add_lane(lane) end
  call('HSET', KEY.flows, flow, lane, lane, flow)
  return lane
end

-- For a lane that has no jobs left.
function Lanes.close(lane)
  local flow = lane:find('@', 1, true) and call('HGET', KEY.flows, lane)
  if not flow then return end
  call('HDEL', KEY.flows, flow, lane)
  Rq.remove_lane_if_unused(lane)
end

function Lanes.move(job, lane)
  if lane == Rq.lane_of(job) then return end
  local route = lane:match('@(.*)$')
  Rq.move(job, lane)
  if route then Job.save(job, {route = route}) else Job.unset(job, 'route') end
end

function Lanes.move_to_entry(job)
  local entry = job.route and Flow.entry_of(Rq.lane_of(job))
  if not entry or entry == Rq.lane_of(job) then return end
  Lanes.move(job, entry)
  Lanes.open(entry)  -- The upkeep unlists it while all of its jobs are in sub-lanes.
end

return Lanes
