-- The chunks that are in the store. Each has a token, and once it has been written, a size.

-- What a chunk's entries cost Redis, in bytes.
Objects.OVERHEAD = 250
-- A write may still be on its way after its upload has ended. In milliseconds.
local LONGEST_WRITE = 600000

function Objects.has_store()
  if memo.has_store == nil then memo.has_store = call('HEXISTS', KEY.store, 'url') == 1 end
  return memo.has_store
end

function Objects.may_write(upload, url, fleet)
  local store = call('HMGET', KEY.store, 'url', 'fleet')
  return store[1] == url and store[2] == fleet and call('ZSCORE', KEY.uploads, upload) ~= false
end

function Objects.read(digest)
  local token, size = (call('HGET', KEY.objects, digest) or ''):match('^(%w+) ?(%d*)$')
  return token, size ~= '' and size or nil
end

function Objects.confirm(digest, token, size)
  call('HSET', KEY.objects, digest, token .. ' ' .. size)
  call('HINCRBY', KEY.store, 'writes', 1)
  call('HINCRBY', KEY.store, 'chunks', 1)
  call('HINCRBY', KEY.store, 'bytes', size)
end

local function uncount(size)
  call('HINCRBY', KEY.store, 'chunks', -1)
  call('HINCRBY', KEY.store, 'bytes', '-' .. size)
end

-- Has the next upload of this chunk write it again. Returns whether anything still needs it.
function Objects.doubt(digest, doubted_token)
  local token, size = Objects.read(digest)
  if not token or token ~= (doubted_token or token) then return false end
  if size then uncount(size) end
  call('HSET', KEY.objects, digest, token)
  return true
end

-- For a chunk that no archive has. Returns the bytes that this frees in Redis.
function Objects.discard(digest)
  local token, size = Objects.read(digest)
  if not token then return 0 end
  if size then uncount(size) end
  call('HDEL', KEY.objects, digest)
  call('ZADD', KEY.garbage, size and NOW or now + LONGEST_WRITE, digest .. '.' .. token)
  return Objects.OVERHEAD
end
