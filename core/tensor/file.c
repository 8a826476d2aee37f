#include "tensor/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

static bool write_tensor(FILE *stream, const dnn_tensor *tensor, uLong *crc) {
    size_t bytes = dnn_tensor_bytes(tensor);
    Bytef *row_major = malloc(bytes);
    if (!row_major) return false;
    dnn_tensor_export(tensor, row_major);
    *crc = crc32_z(*crc, row_major, bytes);
    bool is_written = fwrite(row_major, bytes, 1, stream) == 1;
    free(row_major);
    return is_written;
}

static bool write_contents(FILE *stream, const dnn_tensor_file *file) {
    size_t sealed = file->seal_at + DNN_SEAL_DIGITS;
    uLong crc = crc32_z(0, (const Bytef *)file->header + sealed, file->header_bytes - sealed);
    if (fwrite(file->header, file->header_bytes, 1, stream) != 1) return false;
    for (size_t i = 0; i < file->count; i++)
        if (!write_tensor(stream, file->tensors[i], &crc)) return false;
    if (fseek(stream, (long)file->seal_at, SEEK_SET) != 0) return false;
    if (fprintf(stream, "%0*lx", DNN_SEAL_DIGITS, crc) < 0 || fflush(stream) != 0) return false;
    return fsync(fileno(stream)) == 0 || errno == EINVAL; // some file systems have no fsync
}

// The new name must outlast a power cut before older files are removed.
static void sync_folder_of(const char *path) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_CLOEXEC);
    if (folder < 0) return;
    fsync(folder);
    close(folder);
}

int dnn_tensor_file_write(const dnn_tensor_file *file) {
    FILE *stream = fopen(file->draft, "wbe");
    if (!stream) return errno;
    int cause = write_contents(stream, file) ? 0 : errno;
    if (fclose(stream) != 0 && !cause) cause = errno;
    if (!cause && rename(file->draft, file->path) != 0) cause = errno;
    if (cause) remove(file->draft);
    else sync_folder_of(file->path);
    return cause;
}
