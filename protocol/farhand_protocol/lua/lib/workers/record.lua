-- A worker's record. In Lua it is a table with an `id`.

-- Only the fields that scripts use.
function Worker.read(id)
  local stored = call('HMGET', KEY.worker .. id, 'name', 'host', 'workdir', 'queues', 'all_labels',
    'disk', 'lease', 'renewed_at', 'claim', 'draining', 'free_slots', 'full_at')
  return stored[1] and {id = id, name = stored[1], host = stored[2], workdir = stored[3],
    queues = cjson.decode(stored[4]), all_labels = stored[5], disk = stored[6], lease = stored[7],
    renewed_at = stored[8], claim = stored[9] or '0', draining = stored[10],
    free_slots = stored[11] or '0', full_at = stored[12]}
end

function Worker.is_silent(worker_id)
  local renewed_at = tonumber(redis.pcall('HGET', KEY.worker .. worker_id, 'renewed_at')) or 0
  return now - renewed_at > RULE.SILENT_AFTER
end

-- Whether it serves the job's queue, and has its labels.
function Worker.serves(worker, job)
  for label in (job.route or ''):gmatch('[^+]+') do
    if not worker.all_labels:find('+' .. label .. '+', 1, true) then return false end
  end
  for _, queue in ipairs(worker.queues) do
    if queue == job.queue then return true end
  end
  return false
end

-- Amounts of resources are text such as `cpus=1500,gpus=1`. A claim says what the worker has
-- `free`. Returns what would be left of that, or nil if it is too little.
function Worker.left_after(worker, needs)
  local free = ',' .. worker.free
  for name, needed in needs:gmatch('([^=,]+)=(%d+)') do
    local _, last = free:find(',' .. name .. '=', 1, true)
    local amount, rest = free:match('^(%d*)(.*)$', (last or #free) + 1)
    local left = (tonumber(amount) or 0) - needed
    if left < 0 then return nil end
    if last then free = free:sub(1, last) .. string.format('%.0f', left) .. rest end
  end
  return free:sub(2)
end
