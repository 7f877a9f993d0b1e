-- Gives a worker jobs for its free slots, from its queues in their order.
-- In:  worker id, the claim's number (one higher for each new claim), free slots.
-- Out: for each job {id, attempt, RQ's `data`, 1 if a reader holds it}.
--#include lease

local MOST_JOBS, MOST_POPS = 64, 1000

local worker, number, free = read_worker(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local claimed = {}
if not worker or number < tonumber(worker.claim or 0) then return claimed end

local function hand_over(job)
  claimed[#claimed + 1] = {job.id, tonumber(job.attempt),
    call('HGET', RQ.job .. job.id, 'data') or '', call('EXISTS', KEY.holds .. job.id)}
end

ignore_memory_limit()
extend_lease(worker)

if number == tonumber(worker.claim) then
  for _, id in ipairs(call('SMEMBERS', KEY.owned .. worker.id)) do
    local job = read_job(id)
    if job and tonumber(job.claim) == number then hand_over(job) end
  end
  return claimed
end
call('HSET', KEY.worker .. worker.id, 'claim', number)

local function start(job)
  if job.adopted then call('PERSIST', RQ.job .. job.id) end  -- RQ's `ttl` is for queued jobs.
  take_ownership(job, worker, number)
  add_entry(job, 0, cjson.encode({type = 'started', worker = worker.name}))
  announce(job)
  hand_over(job)
end

local state = worker_state(worker)
if state == 'draining' or state == 'suspended' then free = 0 end

local queues, left_behind, pops = cjson.decode(worker.queues), {}, 0
for _, queue in ipairs(queues) do
  local list = RQ.queue .. QUEUE_PREFIX .. queue
  local waiting = call('LLEN', list)
  call('ZREM', KEY.idle .. queue, worker.id)
  -- Leave the other idle workers their share, so that a burst spreads over the fleet.
  local share = waiting > 0 and math.ceil(waiting / (1 + call('ZCARD', KEY.idle .. queue))) or 0
  while share > 0 and waiting > 0 and free > 0 and #claimed < MOST_JOBS and pops < MOST_POPS do
    local job = load_job(call('LPOP', list) or '')
    waiting, pops = waiting - 1, pops + 1
    if job and job.state == 'queued' then
      start(job)
      share, free = share - 1, free - 1
    end
  end
  if waiting > 0 then
    left_behind[#left_behind + 1] = queue
    -- A later queue must not get the slots that this one may still need.
    if free > 0 then break end
  end
end

for _, queue in ipairs(queues) do
  if free > 0 then
    call('ZADD', KEY.idle .. queue, free, worker.id)
  else
    call('ZREM', KEY.idle .. queue, worker.id)
  end
end
for _, queue in ipairs(left_behind) do poke(queue) end
call('HSET', RQ.worker .. worker.id, 'state',
  state == 'idle' and #claimed > 0 and 'busy' or state)
return claimed
