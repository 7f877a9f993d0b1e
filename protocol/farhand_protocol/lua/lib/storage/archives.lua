-- Synced trees and collected files. An archive is a list of chunks, which archives share.
-- It lives while a job or an upload uses it. An upload's id is the archive's, a colon and a token.

Archives.CHUNK_OVERHEAD = 300

local function drop_archive(id)
  local digests, freed = call('HGET', KEY.archive .. id, 'chunks') or '', 0
  for digest in digests:gmatch(('%x'):rep(64)) do
    if call('HINCRBY', KEY.chunks, digest, -1) <= 0 then
      local size = call('STRLEN', KEY.chunk .. digest)
      if size > 0 then freed = freed + size + Archives.CHUNK_OVERHEAD end
      call('HDEL', KEY.chunks, digest)
      call('DEL', KEY.chunk .. digest)
    end
  end
  call('DEL', KEY.archive .. id)
  Usage.add(-freed - #digests)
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
