-- Unregisters a worker that is exiting.
-- In:  worker id.
-- Out: nothing.
--#include lease

ignore_memory_limit()
call('DEL', KEY.drained .. ARGV[1])
remove_worker(ARGV[1], 'its worker exited without reporting the outcome')
