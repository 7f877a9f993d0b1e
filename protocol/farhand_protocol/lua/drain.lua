-- Tells a worker to take no more jobs, and to exit when its own have ended.
-- In:  worker id.
-- Out: nothing.
--#include lanes

local worker = read_worker(ARGV[1])
if not worker then return end
ignore_memory_limit()
call('HSET', KEY.worker .. worker.id, 'draining', 1)
-- Apart from the worker's record, which goes if it is reaped before it hears of this.
call('SET', KEY.drained .. worker.id, 1, 'EX', 7 * 86400)
send(worker.id, '{"type":"drain"}')
