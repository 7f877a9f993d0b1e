-- Synced trees and collected files. An archive is a list of chunks, which archives share.
-- It lives while a job or an upload uses it. An upload's id is the archive's, a colon and a token.

Archives.CHUNK_OVERHEAD = 300

-- The digests of 500 chunks. Releasing more in one script would hold up Redis.
local PAGE = 500 * 64

local function release_chunks(digests)
  local freed = 0
  for at = 1, #digests, 64 do
    local digest = digests:sub(at, at + 63)
    if call('HINCRBY', KEY.chunks, digest, -1) <= 0 then
      local size = call('STRLEN', KEY.chunk .. digest)
      if size > 0 then freed = freed + size + Archives.CHUNK_OVERHEAD end
      if Objects.has_store() then freed = freed + Objects.discard(digest) end
      call('HDEL', KEY.chunks, digest)
      call('DEL', KEY.chunk .. digest)
    end
  end
  Usage.add(-freed)
end

local function drop_archive(id)
  local all, counted = unpack(call('HMGET', KEY.archive .. id, 'chunks', 'counted'))
  local digests = counted and all:sub(1, 64 * counted) or all or ''
  -- Without a store the budget bounds an archive, and eviction must see at once what it frees.
  if #digests > PAGE and Objects.has_store() then
    for at = 1, #digests, PAGE do call('RPUSH', KEY.dropped, digests:sub(at, at + PAGE - 1)) end
  else
    release_chunks(digests)
  end
  call('DEL', KEY.archive .. id)
  Usage.add(-#(all or ''))
end

-- Goes on with the large archives that were dropped. Returns whether there was any.
function Archives.release_dropped()
  local digests = call('LPOP', KEY.dropped)
  if digests then release_chunks(digests) end
  return digests ~= false
end

function Archives.of_upload(upload)
  return upload:match('^%x*')
end

-- Returns whether it exists.
function Archives.use(id)
  return call('EXISTS', KEY.archive .. id) == 1 and call('HINCRBY', KEY.archive .. id, 'users', 1)
end

function Archives.release(id)
  if id and call('HINCRBY', KEY.archive .. id, 'users', -1) <= 0 then drop_archive(id) end
end

function Archives.end_upload(upload)
  if upload and call('ZREM', KEY.uploads, upload) == 1 then
    Archives.release(Archives.of_upload(upload))
  end
end

-- Has a worker delete the files that it keeps for this attempt. After a day it does so anyway.
function Archives.discard_kept(attempt)
  if not attempt.kept_as or now - (attempt.finished_at or now) > 86400000 then return end
  call('SADD', KEY.discarded .. attempt.kept_on, attempt.kept_as)
  call('EXPIRE', KEY.discarded .. attempt.kept_on, 86400)
  Inbox.send_chores(attempt.kept_on)
end
