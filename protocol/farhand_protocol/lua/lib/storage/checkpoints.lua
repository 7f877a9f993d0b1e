-- A checkpoint is a list of layers, which checkpoints share. It lives while a workspace, a
-- snapshot, a job or a pin uses it. A layer lies on workers' disks until it is `stored` as an
-- archive of the same id.

local function release_layer(id)
  if call('HINCRBY', KEY.layer .. id, 'users', -1) > 0 then return end
  local stored = call('HGET', KEY.layer .. id, 'stored')
  for _, field in ipairs(call('HKEYS', KEY.layer .. id)) do
    if field:sub(1, 5) == 'disk ' then Inbox.send_chores(field:sub(6)) end
  end
  call('DEL', KEY.layer .. id)
  if not stored then return end
  local left = stored ~= '0' and call('INCRBY', KEY.layer_bytes, '-' .. stored)
  if left and left <= 0 then call('DEL', KEY.layer_bytes) end
  Archives.release(id)
end

-- Returns whether it exists.
function Checkpoints.use(id)
  local key = KEY.checkpoint .. id
  return call('EXISTS', key) == 1 and call('HINCRBY', key, 'users', 1)
end

-- Makes it if need be, and uses it. `layers` are ids, with spaces between them.
function Checkpoints.add(id, about, layers)
  if Checkpoints.use(id) then return end
  call('HSET', KEY.checkpoint .. id, 'users', 1, 'about', about, 'layers', layers)
  for layer in layers:gmatch('%x+') do call('HINCRBY', KEY.layer .. layer, 'users', 1) end
end

function Checkpoints.release(id)
  if not id or call('HINCRBY', KEY.checkpoint .. id, 'users', -1) > 0 then return end
  local layers = call('HGET', KEY.checkpoint .. id, 'layers') or ''
  call('DEL', KEY.checkpoint .. id)
  for layer in layers:gmatch('%x+') do release_layer(layer) end
end

-- A pin is a checkpoint's id, a colon and a token.
function Checkpoints.unpin(pin)
  if call('ZREM', KEY.pins, pin) == 1 then Checkpoints.release(pin:match('^%x*')) end
end

-- Its archive has been uploaded, and takes so many `bytes` of Redis. Returns whether it is stored.
function Checkpoints.store_layer(id, bytes)
  local key = KEY.layer .. id
  call('HDEL', key, 'damaged')
  if call('HEXISTS', key, 'stored') == 1 then return true end
  if call('EXISTS', key) == 0 or not Archives.use(id) then return false end
  call('HSET', key, 'stored', bytes)
  if bytes ~= '0' then call('INCRBY', KEY.layer_bytes, bytes) end
  return true
end
