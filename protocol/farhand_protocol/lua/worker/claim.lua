-- Gives a worker what is ready for it, and then plain jobs for the slots that are left.
-- In:  worker id, the claim's number (one higher for each new claim), free slots or -1 if it
--      is draining, its free resources, and why it cannot start jobs or ''.
-- Out: {ms until it should claim again or -1, then for each job what `Claim.hand_over` gives}.
local worker, number = Worker.read(ARGV[1]), tonumber(ARGV[2])
if not worker or number < tonumber(worker.claim) then return {-1} end
worker.reply = {-1}

if number == tonumber(worker.claim) then
  for _, id in ipairs(call('HKEYS', KEY.owned .. worker.id)) do
    if redis.pcall('HGET', KEY.job .. id, 'claim') == ARGV[2] then
      Claim.hand_over(worker, Job.read(id))
    end
  end
  worker.reply[1] = 0  -- The first reply may have asked for that.
  return worker.reply
end
-- It could be reaped before its next heartbeat, and would then lose jobs that it has never started.
if now - worker.renewed_at > worker.lease / 2 then return {100} end

local key, was_idle = KEY.worker .. worker.id, worker.free_slots ~= '0'
if ARGV[3] == '-1' then worker.draining = call('HSET', key, 'draining', '1') end
-- Most claims of a batch find none of these.
local slotless, is_suspended = KEY.slotless .. (worker.disk or worker.id), false
local found = call('EXISTS', RQ.suspended, KEY.contested, KEY.ready .. worker.id, slotless)
memo.is_contested = false
if found > 0 then
  is_suspended, memo.is_contested = unpack(call('MGET', RQ.suspended, KEY.contested))
  found = found - (is_suspended and 1 or 0) - (memo.is_contested and 1 or 0)
end
worker.claim, worker.free, worker.is_broken = ARGV[2], ARGV[4], ARGV[5] ~= ''
worker.free_slots = (worker.draining or worker.is_broken or is_suspended) and 0 or tonumber(ARGV[3])
worker.full_at = was_idle and worker.full_at or NOW

if is_suspended then worker.reply[1] = 1000 end  -- Nothing announces `rq resume`.
local leaves_offers = is_suspended and not worker.draining
if found > 0 and not leaves_offers and Claim.take_ready(worker) then found = found - 1 end
if found > 0 then Claim.take_slotless(worker, slotless) end
for _, queue in ipairs(worker.queues) do
  if memo.is_contested then break end
  if select(2, Faults.try(Claim.take_plain, worker, queue, was_idle)) then break end
end

local free = string.format('%d', worker.free_slots)
for _, queue in ipairs(worker.queues) do
  if free ~= '0' then
    call('ZADD', KEY.idle .. queue, free, worker.id)
  elseif was_idle then
    call('ZREM', KEY.idle .. queue, worker.id)
  end
end
local offered_at = leaves_offers and call('HGET', key, 'offered_at')
  or worker.reply[1] == 0 and NOW or ''  -- Some may remain for the next claim.
call('HSET', key, 'claim', ARGV[2], 'free_slots', free, 'free', worker.free, 'problem', ARGV[5],
  'full_at', worker.full_at, 'offered_at', offered_at)
Changes.note('worker', worker.id)
return worker.reply
