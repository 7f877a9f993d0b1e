-- Begins an upload.
-- In:  the upload's id, its chunks' digests joined together. For a job's collected files, also
--      job id, worker id and attempt: that attempt then keeps the archive through any outage.
-- Out: the digests of the chunks that Redis lacks.

local upload, id, digests = ARGV[1], Archives.of_upload(ARGV[1]), ARGV[2]

local is_first_call = call('ZADD', KEY.uploads, now + Archives.UPLOAD_EXPIRY, upload) == 1
local is_new = call('EXISTS', KEY.archive .. id) == 0
if is_new then
  call('HSET', KEY.archive .. id, 'chunks', digests, 'users', 0)
  Usage.add(#digests)
  call('SET', KEY.format, FORMAT_VERSION, 'NX')
end
if is_first_call then Archives.use(id) end
local job = ARGV[3] and Job.read(ARGV[3])
if job and Job.is_owned(job, ARGV[4], ARGV[5]) and not job.files then
  Archives.use(id)
  Job.save(job, {files = id})
end
local missing = {}
for digest in digests:gmatch(Archives.DIGEST) do
  if is_new then call('HINCRBY', KEY.chunks, digest, 1) end
  if call('EXISTS', KEY.chunk .. digest) == 0 then missing[#missing + 1] = digest end
end
return missing
