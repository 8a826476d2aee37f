// The optimizer's arithmetic. The CPU backend includes this file and NVRTC is handed its text, so
// it has no includes of its own: it needs sqrtf, powf and fminf.
#pragma once

enum { DNN_SGD, DNN_ADAM, DNN_RMSPROP, DNN_ADAGRAD, DNN_ADADELTA };
enum { DNN_DECAY_L2, DNN_DECAY_L1, DNN_DECAY_DECOUPLED };
enum { DNN_TRUST_NONE, DNN_TRUST_LARS, DNN_TRUST_LARC };

// The settings that stay fixed during training.
typedef struct {
    int method, decay_kind, trust_kind;
    int nesterov;
    int caffe;           // the rate is inside SGD's momentum, and Adam's eps is not bias-corrected
    int nvcaffe;         // the trust ratio is NVCaffe's
    int growth_interval; // good steps after which the loss scale doubles; 0 for a fixed scale
    int parts;           // how many batches' gradients were added up
    float square_decay;  // of the running mean of squared gradients
    float eps;
    float clip; // the largest global norm; 0 for no limit
    float trust;
} dnn_rule;

// What the optimizer remembers besides its moments. It lives on the device.
typedef struct {
    float loss_scale;
    float gradient_norm; // of the last step, unscaled and before clipping
    float factor;        // turns the last step's gradients into unscaled, clipped ones
    int steps;           // taken
    int skipped;         // because a gradient was not finite
    int skipped_in_a_row;
    int since_rescale;
} dnn_control;

// What one step does to the elements of one parameter.
typedef struct {
    float factor, rate, momentum, decay, trust;
    int delay; // the steps that were taken before this parameter's first
    float first_correction, second_correction; // Adam's
} dnn_pace;

// Unscales and clips, or skips the step, given the sum of all squared gradients.
static inline void dnn_rule_decide(const dnn_rule *rule, dnn_control *control, double squares) {
    float unscale = 1 / (control->loss_scale * (float)rule->parts);
    float norm = sqrtf((float)squares) * unscale;
    control->gradient_norm = norm;
    if (norm - norm != 0) {
        control->skipped++;
        control->skipped_in_a_row++;
        control->since_rescale = 0;
        if (rule->growth_interval > 0 && control->loss_scale > 1) control->loss_scale /= 2;
        return;
    }
    control->factor = rule->clip > 0 && norm > rule->clip ? unscale * rule->clip / norm : unscale;
    control->steps++;
    control->skipped_in_a_row = 0;
    if (rule->growth_interval > 0 && ++control->since_rescale >= rule->growth_interval) {
        control->loss_scale = fminf(2 * control->loss_scale, 16777216.0f);
        control->since_rescale = 0;
    }
}

// Completes a pace whose rate, momentum, decay and delay are set, given one parameter's sums of
// squares.
static inline dnn_pace dnn_rule_pace(const dnn_rule *rule, const dnn_control *control,
                                     dnn_pace pace, float gradient_squares, float weight_squares) {
    pace.factor = control->factor;
    pace.trust = 1;
    if (rule->nvcaffe) {
        float ratio = 1;
        if (gradient_squares > 0 && weight_squares > 0)
            ratio = (1 - pace.momentum) * rule->trust * sqrtf(weight_squares) /
                    (sqrtf(gradient_squares) * pace.factor);
        pace.rate =
            rule->trust_kind == DNN_TRUST_LARC ? fminf(pace.rate, ratio) : pace.rate * ratio;
    } else if (rule->trust_kind != DNN_TRUST_NONE && gradient_squares > 0 && weight_squares > 0) {
        float weight = sqrtf(weight_squares), gradient = sqrtf(gradient_squares) * pace.factor;
        pace.trust = rule->trust * weight / (gradient + pace.decay * weight + rule->eps);
        if (rule->trust_kind == DNN_TRUST_LARC) pace.trust = fminf(pace.trust / pace.rate, 1);
    }
    if (rule->method == DNN_ADAM) {
        float steps = (float)(control->steps - pace.delay);
        pace.first_correction = 1 - powf(pace.momentum, steps);
        pace.second_correction = sqrtf(1 - powf(rule->square_decay, steps));
    }
    return pace;
}

static inline float dnn_mix(float old, float fresh, float keep) {
    return keep * old + (1 - keep) * fresh;
}

// How far a weight with gradient `g` moves. Updates its moments.
static inline float dnn_rule_change(const dnn_rule *rule, const dnn_pace *pace, float g,
                                    float *first, float *second) {
    switch (rule->method) {
    case DNN_SGD: {
        float push = rule->caffe ? pace->rate * g : g;
        *first = pace->momentum * *first + push;
        float change = rule->nesterov ? push + pace->momentum * *first : *first;
        return rule->caffe ? change : pace->rate * change;
    }
    case DNN_ADAM: {
        *first = dnn_mix(*first, g, pace->momentum);
        *second = dnn_mix(*second, g * g, rule->square_decay);
        float eps = rule->caffe ? rule->eps : rule->eps * pace->second_correction;
        float rate = pace->rate * pace->second_correction / pace->first_correction;
        return rate * *first / (sqrtf(*second) + eps);
    }
    case DNN_RMSPROP:
        *second = dnn_mix(*second, g * g, rule->square_decay);
        *first = pace->momentum * *first + g / (sqrtf(*second) + rule->eps);
        return pace->rate * *first;
    case DNN_ADAGRAD: *first += g * g; return pace->rate * g / (sqrtf(*first) + rule->eps);
    default: {
        *first = dnn_mix(*first, g * g, rule->square_decay);
        float change = g * sqrtf((*second + rule->eps) / (*first + rule->eps));
        *second = dnn_mix(*second, change * change, rule->square_decay);
        return pace->rate * change;
    }
    }
}

// The new value of a weight, given its scaled gradient.
static inline float dnn_rule_apply(const dnn_rule *rule, const dnn_pace *pace, float weight,
                                   float gradient, float *first, float *second) {
    float g = gradient * pace->factor;
    if (rule->decay_kind == DNN_DECAY_L2) g += pace->decay * weight;
    if (rule->decay_kind == DNN_DECAY_L1) g += pace->decay * (float)((weight > 0) - (weight < 0));
    if (rule->decay_kind == DNN_DECAY_DECOUPLED) weight -= pace->rate * pace->decay * weight;
    return weight - dnn_rule_change(rule, pace, g * pace->trust, first, second);
}
