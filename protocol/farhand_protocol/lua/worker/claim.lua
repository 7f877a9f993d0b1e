-- Gives a worker what is ready for it, and then plain jobs for the slots that are left.
-- In:  worker id, the claim's number (one higher for each new claim), free slots or -1 if it
--      is draining, its free resources, and why it cannot start jobs or ''. For RQ's tools, how
--      many of its attempts have succeeded, how many have not, and their seconds in all.
-- Out: {ms until it should claim again or -1, then for each job what `Claim.hand_over` gives}.

local worker, number, free = Worker.read(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if not worker or number < tonumber(worker.claim or 0) then return {-1} end
local key, was_idle = KEY.worker .. worker.id, (worker.free_slots or '0') ~= '0'
worker.reply = {-1}
call('ZADD', KEY.leases, string.format('%d', now + worker.lease), worker.id)

if number == tonumber(worker.claim) then
  for _, id in ipairs(call('HKEYS', KEY.owned .. worker.id)) do
    if redis.pcall('HGET', KEY.job .. id, 'claim') == ARGV[2] then
      Claim.hand_over(worker, Job.read(id))
    end
  end
  worker.reply[1] = 0  -- The first reply may have asked for that.
  return worker.reply
end

if free < 0 and not worker.draining then
  worker.draining = '1'
  call('HSET', key, 'draining', '1')
end
local is_busy = free < tonumber(worker.slots)
local slotless = KEY.slotless .. (worker.disk or worker.id)
-- Most claims of a batch find none of these.
local is_special =
  call('EXISTS', Rq.SUSPENDED_KEY, KEY.contested, KEY.ready .. worker.id, slotless) > 0
local is_suspended = is_special and call('EXISTS', Rq.SUSPENDED_KEY) == 1
local state = worker.draining and 'draining' or ARGV[5] ~= '' and 'unhealthy'
  or is_suspended and 'suspended'
worker.claim, worker.free, worker.free_slots = ARGV[2], ARGV[4], state and 0 or free
worker.full_at, worker.is_broken = was_idle and worker.full_at or NOW, ARGV[5] ~= ''

if is_special then
  if is_suspended then worker.reply[1] = 1000 end  -- Nothing announces `rq resume`.
  if worker.draining or not is_suspended then Claim.take_ready(worker) end
  Claim.take_slotless(worker, slotless)
else
  memo.is_contested = false
end
for _, queue in ipairs(was_idle and worker.queues or {}) do
  call('ZREM', KEY.idle .. queue, worker.id)
end
for _, queue in ipairs(worker.queues) do
  if Changes.is_contested() or Claim.take_plain(worker, queue, was_idle) then break end
end

free = string.format('%d', worker.free_slots)
for _, queue in ipairs(free ~= '0' and worker.queues or {}) do
  call('ZADD', KEY.idle .. queue, free, worker.id)
end
call('HSET', key, 'renewed_at', NOW, 'spared', '0', 'claim', ARGV[2], 'free_slots', free,
  'free', worker.free, 'problem', ARGV[5], 'full_at', worker.full_at, 'offered_at', '')
Changes.note('worker', worker.id)
state = state or (is_busy or worker.reply[2]) and 'busy' or 'idle'
Rq.update_worker(worker.id, state, ARGV[6], ARGV[7], ARGV[8])
return worker.reply
