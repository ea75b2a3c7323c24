// The gradients of `normalize`, in one pass over memory if a row fits in its team's registers. Each team also sums the
// parameters' gradients over its own rows, and `column_sum` then adds up the teams, so no atomics are needed. A thread
// writes only the elements of `dx` whose `grad` it has read, so the two may be one buffer.
// Defines: INPUT, WEIGHT, GRADIENT, OUTPUT.

// This thread's share of a team's row of sums. The rows are 4 * QUADS * TEAM floats apart, and `all` may be null.
struct TeamSums {
    Quad* mine;
    Quad held[HELD ? QUADS : 1] = {};

    __device__ TeamSums(Quad* all) : mine(all ? all + team_index() * QUADS * TEAM + threadIdx.x % TEAM : nullptr) {
        if (!HELD && mine) FOR_EACH_QUAD(i) mine[i * TEAM] = {};
    }

    __device__ void add(u32 i, Quad terms) {
        if constexpr (HELD) {
            FOR_EACH_OF_QUAD(j) held[i].at[j] += terms.at[j];
        } else if (mine) {
            FOR_EACH_OF_QUAD(j) mine[i * TEAM].at[j] += terms.at[j];
        }
    }

    __device__ void finish() const {
        if (HELD && mine) FOR_EACH_QUAD(i) mine[i * TEAM] = held[i];
    }
};

KERNEL(THREADS) norm_vjp(const INPUT* x, const WEIGHT* weights, const GRADIENT* grads, OUTPUT* dx, Quad* weight_parts,
                         Quad* bias_parts, u32 rows, u32 centred, float eps) {
    wait_for_inputs();
    Row<WEIGHT> weight(weights, weights != nullptr);
    TeamSums of_weight(weight_parts), of_bias(bias_parts);
    FOR_EACH_TEAM_ROW(row, rows) {
        Row<GRADIENT> grad(grads + row * COLS, row < rows);
        Normalized<INPUT> normalized({x + row * COLS, row < rows}, centred, eps);
        // A normalized row cannot grow, nor can a centred one shift, so those parts of its gradient are taken off.
        float growth = 0.0f, shift = 0.0f;
        FOR_EACH_QUAD(i) {
            Quad weighted = weigh(grad[i], weight, i), unit = normalized[i];
            FOR_EACH_OF_QUAD(j) {
                growth += weighted.at[j] * unit.at[j];
                shift += weighted.at[j];
            }
        }
        growth = team_mean(growth);
        shift = centred ? team_mean(shift) : 0.0f;
        if (row >= rows) continue;
        FOR_EACH_QUAD(i) {
            Quad incoming = grad[i], unit = normalized[i], result = weigh(incoming, weight, i);
            FOR_EACH_OF_QUAD(j) {
                result.at[j] = (result.at[j] - shift - unit.at[j] * growth) * normalized.inverse_root;
                unit.at[j] *= incoming.at[j];
            }
            of_weight.add(i, unit);
            of_bias.add(i, incoming);
            store_quad(dx + row * COLS, i, result);
        }
    }
    of_weight.finish();
    of_bias.finish();
}
