// Saves to one folder of a bucket.
//
// A new file is a multipart upload, which no reader sees until its commit completes it. Its bytes
// come in order, and each part goes up on a thread of its own, with its CRC. Parts that lie
// ready in the host's memory go from there; the others wait in a bounded set of buffers. A file
// that is destroyed before its commit is aborted. A small file waits in memory, and is committed by
// one PUT.
//
// A turn at the folder is a lease: an object that is made only if it is missing, and that its
// holder keeps rewriting. One that stays the same for ten seconds was left by a kill, and is taken
// over. A holder that couldn't rewrite it in time sends no more requests.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "io/folder_writer.hpp"
#include "io/remote/bucket_client.hpp"

namespace tonnage::io {

/// `prefix` starts the keys of the folder's files.
std::unique_ptr<FolderWriter> bucket_writer(std::shared_ptr<const BucketClient> client,
                                            std::filesystem::path folder, std::string prefix);

}  // namespace tonnage::io
