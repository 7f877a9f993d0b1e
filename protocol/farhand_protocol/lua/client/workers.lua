-- Lists the workers, after reaping expired leases.
-- In:  nothing.
-- Out: each worker as JSON.
local Amounts = require 'scheduling/amounts'
local Lease = require 'workers/lease'
local Worker = require 'workers/record'

Lease.reap()
local workers = {}
for _, id in ipairs(call('ZRANGE', KEY.leases, 0, -1)) do
  local worker = Worker.read(id)
  if worker then
    worker.state = Worker.is_silent(id) and 'unreachable' or Worker.state(worker)
    worker.running, worker.hosted = call('SCARD', KEY.owned .. id), 0
    for _, key in ipairs(call('ZRANGE', KEY.hosted .. id, 0, -1)) do
      local host, turn = unpack(call('HMGET', KEY.session .. key, 'job', 'turn'))
      worker.running = worker.running - (host and 1 or 0) - (turn and 1 or 0)
      worker.hosted = worker.hosted + 1
    end
    local in_use = Amounts.add({}, worker.kept or '', 1)
    for _, job_id in ipairs(call('SMEMBERS', KEY.owned .. id)) do
      local job = redis.pcall('HMGET', KEY.job .. job_id, 'needs', 'session')
      if job[1] and not job[2] then Amounts.add(in_use, job[1], 1) end
    end
    worker.in_use, worker.lanes = Amounts.format(in_use), nil
    workers[#workers + 1] = cjson.encode(worker)
  end
end
return workers
