#include "loader/pipeline.h"

#include <float.h>

#include "base/numbers.h"
#include "loader/random.h"

enum { X, Y };

// A rectangle of the source, as the low and high ends along each axis.
typedef struct {
    double low[2], high[2];
} extent;

// The image as the moves so far have left it.
typedef struct {
    int height, width;
    double map[2][3];     // from its coordinates to the source's
    double outline[2][3]; // the same for boxes, which aligning corners does not move
    extent shown;         // what has not been cropped away
    extent blended; // what was shown at the last resize, whose filter reaches past later crops
    bool is_resized, is_turned, aligns_corners;
    dnn_crop_choice choice;
} frame;

static void multiply(double map[2][3], const double step[2][3]) {
    for (int axis = X; axis <= Y; axis++) {
        double *row = map[axis], a = row[0], b = row[1];
        row[0] = a * step[X][0] + b * step[Y][0];
        row[1] = a * step[X][1] + b * step[Y][1];
        row[2] += a * step[X][2] + b * step[Y][2];
    }
}

// The next frame's (x, y) is this one's `step` times (x, y, 1).
static void compose(frame *f, const double step[2][3]) {
    multiply(f->map, step);
    multiply(f->outline, step);
}

// Where the frame lies in the source, less `inset` pixels on each side.
static extent bounds(const frame *f, double inset) {
    extent all;
    for (int axis = X; axis <= Y; axis++) {
        const double *row = f->map[axis];
        double centre = row[0] * f->width / 2 + row[1] * f->height / 2 + row[2];
        double reach =
            fabs(row[0]) * (f->width / 2.0 - inset) + fabs(row[1]) * (f->height / 2.0 - inset);
        all.low[axis] = centre - reach;
        all.high[axis] = centre + reach;
    }
    return all;
}

// The window may reach beyond the frame, which pads it.
static void cut(frame *f, int left, int top, int height, int width) {
    compose(f, (const double[2][3]){{1, 0, left}, {0, 1, top}});
    f->height = height;
    f->width = width;
    if (f->is_turned) return;
    extent window = bounds(f, 0);
    for (int axis = X; axis <= Y; axis++) {
        f->shown.low[axis] = fmax(f->shown.low[axis], window.low[axis]);
        f->shown.high[axis] = fmin(f->shown.high[axis], window.high[axis]);
    }
}

static void stretch(frame *f, int height, int width) {
    const double by_edges[2][3] = {{(double)f->width / width, 0, 0},
                                   {0, (double)f->height / height, 0}};
    double x = (f->width - 1) / fmax(width - 1, 1), y = (f->height - 1) / fmax(height - 1, 1);
    const double by_centres[2][3] = {{x, 0, (1 - x) / 2}, {0, y, (1 - y) / 2}};
    multiply(f->map, f->aligns_corners ? by_centres : by_edges);
    multiply(f->outline, by_edges);
    f->height = height;
    f->width = width;
    f->blended = f->shown;
    f->is_resized = true;
}

static void scale(frame *f, int64_t short_side) {
    int64_t side = dnn_min(f->height, f->width), most = 1 << 30;
    stretch(f, (int)dnn_min(f->height * short_side / side, most),
            (int)dnn_min(f->width * short_side / side, most));
}

static void cover(frame *f, int height, int width) {
    double ratio = fmin((double)f->height / height, (double)f->width / width);
    stretch(f, (int)fmin(rint(f->height / ratio), 1 << 30),
            (int)fmin(rint(f->width / ratio), 1 << 30));
}

static int scaled_side(int side, const double range[2], int least, uint64_t *random) {
    return (int)fmin(fmax(round(side * dnn_random_real(random, range[0], range[1])), least),
                     1 << 30);
}

static void elongate(frame *f, const dnn_move *move, uint64_t *random) {
    bool is_wide = f->width == f->height ? dnn_random_whole(random, 0, 1) : f->width > f->height;
    if (is_wide) stretch(f, f->height, scaled_side(f->height, move->range, 1, random));
    else stretch(f, scaled_side(f->width, move->range, 1, random), f->width);
}

static void distort(frame *f, const dnn_move *move, uint64_t *random) {
    int height = scaled_side(f->height, move->range, move->height, random);
    stretch(f, height, scaled_side(f->width, move->ratio, move->width, random));
}

static void cap(frame *f) {
    stretch(f, (int)fmin(f->height, f->shown.high[Y]), (int)fmin(f->width, f->shown.high[X]));
}

static void rotate(frame *f, double degrees) {
    double c = cos(degrees * M_PI / 180), s = sin(degrees * M_PI / 180);
    double x = f->width / 2.0, y = f->height / 2.0;
    compose(f, (const double[2][3]){{c, -s, x - c * x + s * y}, {s, c, y - s * x - c * y}});
    f->is_turned = true;
}

static void cut_anywhere(frame *f, int height, int width, uint64_t *random) {
    int top = dnn_random_whole(random, 0, f->height - height);
    cut(f, dnn_random_whole(random, 0, f->width - width), top, height, width);
}

static void cut_centre(frame *f, int height, int width) {
    cut(f, (f->width - width) / 2, (f->height - height) / 2, height, width);
}

// Szegedy and others, 2015. If ten tries do not fit, it takes the middle at the nearest aspect.
static void cut_by_area(frame *f, const dnn_move *move, uint64_t *random) {
    for (int tries = 0; tries < 10; tries++) {
        double area =
            dnn_random_real(random, move->range[0], move->range[1]) * f->height * f->width;
        double aspect = exp(dnn_random_real(random, log(move->ratio[0]), log(move->ratio[1])));
        double height = round(sqrt(area / aspect)), width = round(sqrt(area * aspect));
        if (!(height >= 1 && width >= 1 && height <= f->height && width <= f->width)) continue;
        cut_anywhere(f, (int)height, (int)width, random);
        return;
    }
    double aspect = fmin(fmax((double)f->width / f->height, move->ratio[0]), move->ratio[1]);
    cut_centre(f, (int)dnn_clamp(lround(f->width / aspect), 1, f->height),
               (int)dnn_clamp(lround(f->height * aspect), 1, f->width));
}

static dnn_status crop(frame *f, const dnn_move *move, uint64_t *random) {
    if (move->height > f->height || move->width > f->width)
        return dnn_fail("it is %dx%d, too small for a crop of %dx%d; resize or pad it first",
                        f->width, f->height, move->width, move->height);
    if (move->kind == DNN_RANDOM_CROP) cut_anywhere(f, move->height, move->width, random);
    else if (!move->rounds_to_even) cut_centre(f, move->height, move->width);
    else
        cut(f, (int)rint((f->width - move->width) / 2.0),
            (int)rint((f->height - move->height) / 2.0), move->height, move->width);
    return DNN_OK;
}

static void shift(frame *f, const dnn_move *move, uint64_t *random) {
    int top = dnn_random_whole(random, -move->height, move->height);
    cut(f, dnn_random_whole(random, -move->width, move->width), top, f->height, f->width);
}

// Opposite edges move on their own. The scale moves the left with the top, and the right with the
// bottom. Edges that would cross stay where they are.
static void jitter(frame *f, const dnn_move *move, uint64_t *random) {
    const int sides[2] = {[X] = f->width, [Y] = f->height};
    int insets[2][2];
    for (int end = 0; end < 2; end++) {
        double shared = (1 - dnn_random_real(random, move->ratio[0], move->ratio[1])) / 2;
        for (int axis = X; axis <= Y; axis++) {
            double own = dnn_random_real(random, move->range[0], move->range[1]);
            insets[axis][end] = (int)fmin(fmax((shared + own) * sides[axis], -0x1p28), 0x1p28);
        }
    }
    int width = sides[X] - insets[X][0] - insets[X][1];
    int height = sides[Y] - insets[Y][0] - insets[Y][1];
    if (width > 0 && height > 0) cut(f, insets[X][0], insets[Y][0], height, width);
}

static void letterbox(frame *f, int height, int width) {
    int64_t tall = (int64_t)f->height * width / f->width;
    if (tall < height) stretch(f, (int)dnn_max(tall, 1), width);
    else stretch(f, height, (int)dnn_max((int64_t)f->width * height / f->height, 1));
    cut(f, 0, 0, f->height, f->width); // with aligned corners, the source reaches past the frame
    cut_centre(f, height, width);
}

// Samplers come straight after it, so nothing else has to move their objects.
static void expand(frame *f, const dnn_move *move, uint64_t *random) {
    if (dnn_random_real(random, 0, 1) >= move->range[0]) return;
    double factor = dnn_random_real(random, move->ratio[0], move->ratio[1]);
    int height = (int)fmin(f->height * factor, 1 << 30),
        width = (int)fmin(f->width * factor, 1 << 30);
    int left = (int)dnn_random_real(random, 0, width - f->width);
    int top = (int)dnn_random_real(random, 0, height - f->height);
    double *image = f->choice.image;
    image[X] = (double)left / width, image[2 + X] = (double)(left + f->width) / width;
    image[Y] = (double)top / height, image[2 + Y] = (double)(top + f->height) / height;
    cut(f, -left, -top, height, width);
}

static void choose(frame *f) {
    if (f->choice.proposals == 0) return;
    const double *box = f->choice.chosen;
    cut(f, (int)(box[X] * f->width), (int)(box[Y] * f->height),
        (int)fmax((box[2 + Y] - box[Y]) * f->height, 1),
        (int)fmax((box[2 + X] - box[X]) * f->width, 1));
}

static void flip(frame *f, const dnn_move *move, uint64_t *random) {
    if (dnn_random_real(random, 0, 1) >= move->range[0]) return;
    if (move->kind == DNN_FLIP_X) compose(f, (const double[2][3]){{-1, 0, f->width}, {0, 1, 0}});
    else compose(f, (const double[2][3]){{1, 0, 0}, {0, -1, f->height}});
}

static dnn_status apply(frame *f, const dnn_move *move, uint64_t *random) {
    int height = move->height, width = move->width;
    const double *range = move->range;
    switch (move->kind) {
    case DNN_STRETCH: stretch(f, height, width); break;
    case DNN_SCALE: scale(f, dnn_random_whole(random, (int)range[0], (int)range[1])); break;
    case DNN_COVER: cover(f, height, width); break;
    case DNN_CENTRE_CROP:
    case DNN_RANDOM_CROP: return crop(f, move, random);
    case DNN_RESIZED_CROP:
        cut_by_area(f, move, random);
        stretch(f, height, width);
        break;
    case DNN_PAD: cut(f, -width, -height, f->height + 2 * height, f->width + 2 * width); break;
    case DNN_SHIFT: shift(f, move, random); break;
    case DNN_FLIP_X:
    case DNN_FLIP_Y: flip(f, move, random); break;
    case DNN_JITTER: jitter(f, move, random); break;
    case DNN_LETTERBOX: letterbox(f, height, width); break;
    case DNN_ELONGATE: elongate(f, move, random); break;
    case DNN_DISTORT: distort(f, move, random); break;
    case DNN_CAP: cap(f); break;
    case DNN_EXPAND: expand(f, move, random); break;
    case DNN_PROPOSE: dnn_sampler_propose(&move->sampler, &f->choice, random); break;
    case DNN_CHOOSE: choose(f); break;
    case DNN_ROTATE: rotate(f, dnn_random_real(random, range[0], range[1])); break;
    }
    return DNN_OK;
}

// The pixels along one axis that any tap can reach. There is at least one.
static void find_span(const frame *f, int axis, double radius, int size, int *first, int *end) {
    const double slack = 1e-6; // a whole number that arithmetic has blurred stays whole
    extent centres = bounds(f, 0.5), limit = f->is_resized ? f->blended : f->shown;
    double low = fmax(centres.low[axis] - radius + 0.5, limit.low[axis]);
    double high = fmin(centres.high[axis] + radius - 0.5, limit.high[axis]);
    *first = (int)dnn_clamp((int64_t)floor(low + slack), 0, size - 1);
    *end = (int)dnn_clamp((int64_t)ceil(high - slack), *first + 1, size);
}

static void make_view(const frame *f, const dnn_pipeline *pipeline, int height, int width,
                      dnn_view *view) {
    for (int axis = X; axis <= Y; axis++) {
        const double *row = f->map[axis];
        for (int i = 0; i < 3; i++) view->map[axis][i] = (float)row[i];
        view->radius[axis] = pipeline->antialias ? (float)fmax(hypot(row[0], row[1]), 1) : 1;
        view->shown[axis] = pipeline->repeats_edges ? -FLT_MAX : (float)f->shown.low[axis];
        view->shown[2 + axis] = pipeline->repeats_edges ? FLT_MAX : (float)f->shown.high[axis];
    }
    view->is_cubic = pipeline->is_cubic;
    view->has_floats = false;
    double lobes = pipeline->is_cubic ? 2 : 1;
    find_span(f, X, lobes * view->radius[X], width, &view->box.left, &view->box.right);
    find_span(f, Y, lobes * view->radius[Y], height, &view->box.top, &view->box.bottom);
}

// Inverts the outline.
static void make_framing(const frame *f, int height, int width, dnn_framing *framing) {
    const double(*m)[3] = f->outline;
    const double source[2] = {width, height}, result[2] = {f->width, f->height};
    const double adjugate[2][2] = {{m[Y][1], -m[X][1]}, {-m[Y][0], m[X][0]}};
    for (int axis = X; axis <= Y; axis++) {
        const double *row = adjugate[axis];
        double divisor = (m[X][0] * m[Y][1] - m[X][1] * m[Y][0]) * result[axis];
        framing->map[axis][X] = (float)(row[X] * width / divisor);
        framing->map[axis][Y] = (float)(row[Y] * height / divisor);
        framing->map[axis][2] = (float)(-(row[X] * m[X][2] + row[Y] * m[Y][2]) / divisor);
        framing->shown[axis] = (float)(f->shown.low[axis] / source[axis]);
        framing->shown[2 + axis] = (float)(f->shown.high[axis] / source[axis]);
    }
}

// Beta(alpha, alpha), by Ulrich's method or, below 1, by Joehnk's in logarithms.
static double draw_beta(uint64_t *random, double alpha) {
    if (alpha == 1) return dnn_random_real(random, 0, 1);
    for (;;) {
        double u = 1 - dnn_random_real(random, 0, 1), v = 1 - dnn_random_real(random, 0, 1);
        if (alpha > 1) return 0.5 + sqrt(1 - pow(u, 2 / (2 * alpha - 1))) * cos(2 * M_PI * v) / 2;
        double a = log(u) / alpha, b = log(v) / alpha;
        if (exp(a) + exp(b) <= 1) return 1 / (1 + exp(b - a));
    }
}

static dnn_status check_frame(const frame *f) {
    if (dnn_min(f->height, f->width) > 0 && dnn_max(f->height, f->width) <= 1 << 30) return DNN_OK;
    return dnn_fail("at %dx%d it cannot be augmented", f->width, f->height);
}

dnn_status dnn_pipeline_plan(const dnn_pipeline *pipeline, dnn_pick pick, dnn_image *size,
                             dnn_sample sample) {
    int height = size->height, width = size->width;
    frame f = {height,
               width,
               .map = {{1, 0, 0}, {0, 1, 0}},
               .outline = {{1, 0, 0}, {0, 1, 0}},
               .shown = {{0, 0}, {width, height}},
               .aligns_corners = pipeline->aligns_corners,
               .choice = {pick.objects, pick.object_count, .image = {0, 0, 1, 1}}};
    uint64_t key = pick.key;
    DNN_TRY(check_frame(&f));
    for (int i = 0; i < pipeline->draw_count; i++)
        sample.draws[i] = fminf((float)draw_beta(&key, pipeline->draws[i]), 1 - 0x1p-24f);
    for (int i = 0; i < pipeline->move_count; i++) {
        DNN_TRY(apply(&f, &pipeline->moves[i], &key));
        DNN_TRY(check_frame(&f));
    }
    if (pick.height && pick.width) stretch(&f, pick.height, pick.width);
    make_view(&f, pipeline, height, width, sample.view);
    make_framing(&f, height, width, sample.framing);
    size->height = f.height;
    size->width = f.width;
    return DNN_OK;
}

void dnn_view_shrink(dnn_view *view, int factor) {
    // A radius of 1 on a pixel's centre blurs nothing. This one blurs as the full-size filter
    // would.
    const float least_radius = 1.08f;
    if (factor == 1) return;
    for (int axis = X; axis <= Y; axis++) {
        for (int i = 0; i < 3; i++) view->map[axis][i] /= (float)factor;
        view->radius[axis] = fmaxf(view->radius[axis] / (float)factor, least_radius);
    }
    for (int i = 0; i < 4; i++) view->shown[i] /= (float)factor;
    dnn_box box = view->box;
    view->box = (dnn_box){box.left / factor, box.top / factor, (int)dnn_ceil_div(box.right, factor),
                          (int)dnn_ceil_div(box.bottom, factor)};
}
