-- The lanes that have jobs, in the order in which they are served. It is a tree of sorted sets:
-- queue, level, user, batch, lane. So the first lane costs the same to find however many there are.
-- While a queue has only its plain lane, it has no tree.
local Amounts = require 'scheduling/amounts'
local Effort = require 'scheduling/effort'
local Flow = require 'scheduling/flow'
local Lanes = require 'scheduling/lanes'
local Rq = require 'job/rq'
local Shares = require 'scheduling/shares'

local Order = {}

-- Within a batch, routed jobs go first, since fewer workers can take them.
local ROUTED_FIRST = 2 ^ 48
-- Shapes are also sorted by these, to see at once that none fits a worker that is nearly full.
local BOUNDS = {'cpus', 'memory'}
local LONGEST_PAGE, FEW_LANES = 256, 16

local function nodes(place)
  local queue = place.shape.queue
  local level = queue .. '\n' .. place.level
  local user = level .. '\n' .. place.user
  return KEY.order .. queue, level, KEY.order .. user, KEY.order .. user .. '\n' .. place.batch,
    place.shape.text .. '\n' .. place.lane
end

local function lane_score(place, sequence)
  return place.shape.route:find('^[^~]') and sequence - ROUTED_FIRST or sequence
end

local function shapes_key(queue, resource)
  return KEY.fits .. resource .. ':' .. queue
end

-- A user's lanes by the cores that they need. `user` is the key of that user's node.
local function sizes_key(user)
  return KEY.fits .. 'user:' .. user:sub(#KEY.order + 1)
end

local function insert(place, sequence)
  local root, level, user, batch, leaf = nodes(place)
  if call('ZADD', batch, lane_score(place, sequence), leaf) == 0 then return end
  local user_score, batch_score = Shares.scores(place.user, place.batch, sequence)
  call('ZADD', user, 'NX', batch_score, place.batch)
  call('ZADD', KEY.order .. level, 'NX', user_score, place.user)
  call('ZADD', sizes_key(user), Amounts.parse(place.shape.needs).cpus or 0,
    place.batch .. '\n' .. place.lane)
  call('SADD', KEY.levels .. place.user, level)
  call('ZADD', root, place.level, place.level)
  if call('HINCRBY', KEY.shapes, place.shape.text, 1) > 1 then return end
  for _, name in ipairs(BOUNDS) do
    local need = Amounts.parse(place.shape.needs)[name] or 0
    call('ZADD', shapes_key(place.shape.queue, name), need, place.shape.text)
  end
end

local function remove(place)
  local root, level, user, batch, leaf = nodes(place)
  if call('ZREM', batch, leaf) == 0 then return end
  call('ZREM', sizes_key(user), place.batch .. '\n' .. place.lane)
  if call('HINCRBY', KEY.shapes, place.shape.text, -1) <= 0 then
    call('HDEL', KEY.shapes, place.shape.text, 'served by ' .. place.shape.text)
    for _, name in ipairs(BOUNDS) do
      call('ZREM', shapes_key(place.shape.queue, name), place.shape.text)
    end
  end
  if call('EXISTS', batch) == 0 then call('ZREM', user, place.batch) end
  if call('EXISTS', user) == 1 then return end
  call('ZREM', KEY.order .. level, place.user)
  call('SREM', KEY.levels .. place.user, level)
  if call('EXISTS', KEY.order .. level) == 0 then call('ZREM', root, place.level) end
end

-- The level of the lanes that go first, or nil if the queue has no tree.
function Order.first_level(queue)
  return tonumber(call('ZRANGE', KEY.order .. queue, 0, 0)[1])
end

function Order.place_of(lane)
  local flow = call('HGET', KEY.places, lane)
  return flow and Flow.place(lane, flow)
end

local function unfile(place)
  remove(place)
  call('HDEL', KEY.places, place.lane)
  call('ZREM', KEY.parked, place.lane)
  call('HDEL', KEY.room, 'passed ' .. place.lane, 'held ' .. place.lane)
end

-- Files a lane by its first job. Call it whenever that may have changed. `old` saves a lookup.
-- RQ's tools do not call it, so a place can be out of date for a moment.
function Order.update(lane, old)
  old = old or Order.place_of(lane)
  local first = not lane:find('%c') and Rq.queued_at(lane, 0)
  if not first then
    if old then unfile(old) end
    return Lanes.close(lane)
  end
  local flow, sequence = Flow.read(first, lane)
  if old and old.flow == flow then
    local _, _, _, batch, leaf = nodes(old)
    call('ZADD', batch, 'XX', lane_score(old, sequence), leaf)
    return old
  end
  if old then unfile(old) end
  local place = Flow.place(lane, flow)
  call('HSET', KEY.places, lane, flow)
  insert(place, sequence)
  return place
end

-- A queue's plain lane is filed only by claims. Returns whether it is the only lane that is left.
function Order.update_plain(queue)
  local place = Order.update(queue)
  if not place or call('ZCARD', shapes_key(queue, 'cpus')) > 1
      or call('HGET', KEY.shapes, place.shape.text) ~= '1' then
    return false
  end
  unfile(place)
  return true
end

-- Takes a lane that no worker could serve out of the tree, so that no claim has to pass it.
function Order.park(place)
  remove(place)
  call('ZADD', KEY.parked, call('INCR', KEY.lane_number), place.lane)
end

-- These two leave all else that is known of the lane, such as who holds room for it.
function Order.take_out(place)
  remove(place)
end

function Order.put_back(place)
  local _, sequence = Flow.read(Rq.queued_at(place.lane, 0) or '', place.shape.entry)
  insert(place, sequence)
end

function Order.unpark(place)
  unfile(place)
  Order.update(place.lane)
end

-- The user's batches that have a lane within these cores, in order, each as {rank, name}.
-- Nil if there are so many that a walk will soon come to one.
local function batches_within(user, cpus)
  local lanes = call('ZRANGEBYSCORE', sizes_key(user), 0, cpus, 'LIMIT', 0, FEW_LANES + 1)
  Effort.spend(2 + #lanes)
  if #lanes > FEW_LANES then return nil end
  local batches, seen = {}, {}
  for _, lane in ipairs(lanes) do
    local name = lane:match('^[^\n]*')
    local rank = not seen[name] and call('ZRANK', user, name)
    if rank then batches[#batches + 1], seen[name] = {rank, name}, true end
  end
  table.sort(batches, function(a, b) return a[1] < b[1] end)
  return batches
end

-- Calls `visit` with each lane's shape as text, and a function that gives its place, until it
-- returns true. It must not change the tree. Returns the position at which it stopped, which is a
-- rank at each depth. It begins at the position `from`, if there is one. It may leave out lanes
-- that need more than `cpus`, if that is given.
function Order.each(queue, from, visit, cpus)
  local ranks, at_path, at_leaf = {0, 0, 0, 0}, nil, nil
  if from then ranks = {unpack(from)} end
  local function place()
    local shape, lane = at_leaf:match('^(.*)\n(.*)$')
    return Flow.place(lane, at_path:sub(#queue + 2) .. '\n' .. shape)
  end
  local function walk(path, depth)
    local batches = depth == 3 and cpus and batches_within(KEY.order .. path, cpus)
    for _, batch in ipairs(batches or {}) do
      if batch[1] > ranks[3] then ranks[3], ranks[4] = batch[1], 0 end
      if batch[1] == ranks[3] and walk(path .. '\n' .. batch[2], 4) then return true end
    end
    local count, has_more = 2, not batches
    while has_more do
      local names = call('ZRANGE', KEY.order .. path, ranks[depth], ranks[depth] + count - 1)
      Effort.spend(2 + #names / 2)
      for _, name in ipairs(names) do
        if depth == 4 then
          at_path, at_leaf = path, name
          if visit(name:match('^(.*)\n'), place) then return true end
        elseif walk(path .. '\n' .. name, depth + 1) then
          return true
        end
        ranks[depth] = ranks[depth] + 1
      end
      has_more = #names == count
      count = math.min(8 * count, LONGEST_PAGE)
    end
    for deeper = depth, 4 do ranks[deeper] = 0 end
  end
  return walk(queue, 1) and ranks or nil
end

-- For a lane that is in the tree.
function Order.position_of(place)
  local root, level, user, batch, leaf = nodes(place)
  return {call('ZRANK', root, place.level), call('ZRANK', KEY.order .. level, place.user),
    call('ZRANK', user, place.batch), call('ZRANK', batch, leaf)}
end

function Order.position_after(position)
  return {position[1], position[2], position[3], position[4] + 1}
end

-- A queue's shapes, without most of those that need more than `available`. Nil if there are more
-- than `most` of them.
function Order.shapes_within(queue, available, most)
  local key, highest, fewest
  for _, name in ipairs(BOUNDS) do
    local bound = math.max(available[name] or 0, 0)
    local count = call('ZCOUNT', shapes_key(queue, name), 0, bound)
    if count == 0 then return {} end
    if not fewest or count < fewest then
      key, highest, fewest = shapes_key(queue, name), bound, count
    end
  end
  return fewest <= most and call('ZRANGEBYSCORE', key, 0, highest) or nil
end

-- Every lane, also those that RQ does not list, with its flow if it is filed or else false.
function Order.all_lanes()
  local lanes = read_hash(KEY.places) or {}
  for _, lane in ipairs(Rq.lanes()) do lanes[lane] = lanes[lane] or false end
  return lanes
end

return Order
