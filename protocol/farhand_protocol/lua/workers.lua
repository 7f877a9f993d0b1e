-- Lists the workers, after reaping expired leases.
-- In:  nothing.
-- Out: each worker as JSON.
--#include lease

reap()
local workers = {}
for _, id in ipairs(call('ZRANGE', KEY.leases, 0, -1)) do
  local worker = read_worker(id)
  if worker then
    worker.state = is_silent(id) and 'unreachable' or worker_state(worker)
    worker.running = call('SCARD', KEY.owned .. id)
    workers[#workers + 1] = cjson.encode(worker)
  end
end
return workers
