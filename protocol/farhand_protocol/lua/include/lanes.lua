-- A lane is one RQ queue: `default`, or `default@gpu=a100+os=linux` for the jobs of that queue
-- that ask for labels. RQ's set of queues is the list of lanes.
--#include inbox

local LANE_KEY = RQ.queue .. QUEUE_PREFIX

local function read_worker(id)
  local worker = read_hash(KEY.worker .. id)
  if worker then worker.id = id end
  return worker
end

local function all_lanes()
  local lanes = {}
  for _, key in ipairs(call('SMEMBERS', RQ.queues)) do
    if key:sub(1, #LANE_KEY) == LANE_KEY then lanes[#lanes + 1] = key:sub(#LANE_KEY + 1) end
  end
  table.sort(lanes)
  return lanes
end

local function has_labels(labels, route)
  for pair in route:gmatch('[^+]+') do
    local key, value = pair:match('^([^=]*)=(.*)$')
    if not key or labels[key] ~= value then return false end
  end
  return true
end

local function leave_lane(worker_id, lane)
  call('ZREM', KEY.idle .. lane, worker_id)
  call('SREM', RQ.queue_workers .. QUEUE_PREFIX .. lane, RQ.worker .. worker_id)
end

-- Stores and returns the lanes that a worker serves. Within a queue the routed ones come first,
-- since fewer workers can take their jobs.
local function assign_lanes(worker, lanes)
  local labels, assigned, kept = cjson.decode(worker.labels), {}, {}
  for _, queue in ipairs(cjson.decode(worker.queues)) do
    for _, lane in ipairs(lanes) do
      if lane:sub(1, #queue + 1) == queue .. '@' and has_labels(labels, lane:sub(#queue + 2)) then
        assigned[#assigned + 1], kept[lane] = lane, true
      end
    end
    assigned[#assigned + 1], kept[queue] = queue, true
  end
  for _, lane in ipairs(cjson.decode(worker.lanes or '[]')) do
    if not kept[lane] then leave_lane(worker.id, lane) end
  end
  worker.lanes = cjson.encode(assigned)
  call('HSET', KEY.worker .. worker.id, 'lanes', worker.lanes)
  return assigned
end

-- A new lane's workers would otherwise learn of it only when they next renew.
local function open_lane(lane)
  local is_new = call('SADD', RQ.queues, LANE_KEY .. lane) == 1
  local queue, route = lane:match('^(.-)@(.*)$')
  if not (is_new and route) then return end
  local lanes = all_lanes()
  for _, id in ipairs(call('ZRANGE', KEY.leases, 0, -1)) do
    local worker = read_worker(id)
    if worker and has_labels(cjson.decode(worker.labels), route) then
      assign_lanes(worker, lanes)
      local free = call('ZSCORE', KEY.idle .. queue, id)
      if free then call('ZADD', KEY.idle .. lane, free, id) end
    end
  end
end
