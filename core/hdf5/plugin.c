// The plug-in that links HDF5's library.
#include "hdf5/plugin.h"

#include <hdf5.h>
#include <string.h>

enum { GROWTH = 16 << 20 }; // of a file in memory

// The innermost error is the one that names the cause.
static herr_t note_cause(unsigned depth, const H5E_error2_t *error, void *context) {
    if (depth == 0) dnn_set_message("%s", error->desc);
    return 0;
}

// This must directly follow the call, since the next one clears the library's errors.
static dnn_status check(int64_t result) {
    if (result >= 0) return DNN_OK;
    dnn_set_message("HDF5 gives no reason");
    H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, note_cause, NULL);
    return DNN_FAILED;
}

static dnn_status open_file(const char *path, int64_t *file) {
    static int made; // the library refuses two files of one name
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    if (path) return check(*file = H5Fopen(path, H5F_ACC_RDONLY, H5P_DEFAULT));
    char name[32];
    snprintf(name, sizeof name, "/dev/null/%d", made++);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_core(access, GROWTH, false);
    dnn_status status = check(*file = H5Fcreate(name, H5F_ACC_TRUNC, H5P_DEFAULT, access));
    H5Pclose(access);
    return status;
}

static void close_file(int64_t file) { H5Fclose(file); }

static herr_t put_name(hid_t group, const char *name, const H5L_info_t *link, void *names) {
    return fwrite(name, strlen(name) + 1, 1, names) == 1 ? 0 : -1;
}

static dnn_status list(int64_t file, FILE *names) {
    return check(H5Lvisit(file, H5_INDEX_NAME, H5_ITER_INC, put_name, names));
}

static dnn_hdf5_kind kind_of(hid_t type, hid_t space) {
    switch (H5Tget_class(type)) {
    case H5T_FLOAT: return DNN_HDF5_FLOATS;
    case H5T_INTEGER:
        if (H5Tget_size(type) == 1 && H5Tget_sign(type) == H5T_SGN_NONE) return DNN_HDF5_BYTES;
        return DNN_HDF5_INTEGERS;
    case H5T_STRING:
        if (H5Tis_variable_str(type) || H5Sget_simple_extent_npoints(space) != 1) break;
        return DNN_HDF5_TEXT;
    default: break;
    }
    return DNN_HDF5_OTHER;
}

static dnn_hdf5_item describe_set(hid_t type, hid_t space) {
    dnn_hdf5_item item = {kind_of(type, space), H5Sget_simple_extent_ndims(space), {0}};
    if (item.rank < 0 || item.rank > DNN_MAX_RANK || H5Sget_simple_extent_type(space) == H5S_NULL)
        return (dnn_hdf5_item){0};
    if (item.kind == DNN_HDF5_TEXT)
        return (dnn_hdf5_item){DNN_HDF5_TEXT, 1, {(int64_t)H5Tget_size(type)}};
    hsize_t sizes[DNN_MAX_RANK];
    H5Sget_simple_extent_dims(space, sizes, NULL);
    for (int dim = 0; dim < item.rank; dim++) item.shape[dim] = (int64_t)sizes[dim];
    return item;
}

static dnn_status describe(int64_t file, const char *name, dnn_hdf5_item *item) {
    hid_t object = H5Oopen(file, name, H5P_DEFAULT);
    DNN_TRY(check(object));
    *item = (dnn_hdf5_item){0};
    if (H5Iget_type(object) == H5I_DATASET) {
        hid_t type = H5Dget_type(object), space = H5Dget_space(object);
        *item = describe_set(type, space);
        H5Sclose(space);
        H5Tclose(type);
    }
    H5Oclose(object);
    return DNN_OK;
}

// The caller closes it.
static hid_t number_type(dnn_hdf5_kind kind) {
    if (kind == DNN_HDF5_FLOATS) return H5Tcopy(H5T_NATIVE_FLOAT);
    return H5Tcopy(kind == DNN_HDF5_INTEGERS ? H5T_NATIVE_INT32 : H5T_NATIVE_UINT8);
}

static dnn_status read_set(int64_t file, const char *name, dnn_hdf5_kind kind, void *elements) {
    hid_t set = H5Dopen2(file, name, H5P_DEFAULT);
    DNN_TRY(check(set));
    hid_t type = kind == DNN_HDF5_TEXT ? H5Dget_type(set) : number_type(kind);
    dnn_status status = check(H5Dread(set, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, elements));
    H5Tclose(type);
    H5Dclose(set);
    return status;
}

static dnn_status write_set(int64_t file, const char *name, const dnn_hdf5_item *item,
                            const void *elements) {
    bool is_text = item->kind == DNN_HDF5_TEXT;
    hsize_t sizes[DNN_MAX_RANK];
    for (int dim = 0; dim < item->rank; dim++) sizes[dim] = item->shape[dim];
    hid_t type = is_text ? H5Tcopy(H5T_C_S1) : number_type(item->kind);
    if (is_text) H5Tset_size(type, item->shape[0]);
    hid_t space = H5Screate_simple(is_text ? 0 : item->rank, sizes, NULL);
    hid_t linking = H5Pcreate(H5P_LINK_CREATE), creation = H5Pcreate(H5P_DATASET_CREATE);
    H5Pset_create_intermediate_group(linking, true);
    H5Pset_obj_track_times(creation, false); // equal weights then give equal files
    hid_t set = H5Dcreate2(file, name, type, space, linking, creation, H5P_DEFAULT);
    dnn_status status = check(set);
    if (status == DNN_OK) {
        status = check(H5Dwrite(set, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, elements));
        H5Dclose(set);
    }
    H5Pclose(creation);
    H5Pclose(linking);
    H5Sclose(space);
    H5Tclose(type);
    return status;
}

static dnn_status take_image(int64_t file, void *image, size_t *bytes) {
    DNN_TRY(check(H5Fflush(file, H5F_SCOPE_GLOBAL)));
    ssize_t size = H5Fget_file_image(file, image, *bytes);
    DNN_TRY(check(size));
    *bytes = size;
    return DNN_OK;
}

const dnn_hdf5 dnn_hdf5_plugin = {open_file, close_file, list,      describe,
                                  read_set,  write_set,  take_image};
