-- Records a worker's answer to a request.
-- In:  job id, request id, the answer.
-- Out: nothing.
local id, request_id, answer = unpack(ARGV)
if not tonumber(call('HGET', KEY.requests .. id, request_id)) then return end
call('HSET', KEY.requests .. id, request_id, answer)
call('PUBLISH', KEY.settled .. id, '')
