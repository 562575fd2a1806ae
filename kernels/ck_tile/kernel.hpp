// One kernel for every K: a tile goes through CK's pipeline, the fusion and CK's epilogue.

namespace instance {

// The Rows x Columns window at (row, column) of a row-major matrix. A buffer instruction masks what lies
// beyond the last row by itself; beyond the last column lies the next row, which only padding masks.
template <int Rows, int Columns, int Vector, bool PadRows, bool PadColumns,
          auto Store = ck::memory_operation_enum::set, typename Element>
CK_TILE_DEVICE auto window(Element* data, int rows, int columns, int stride, int row, int column) {
    constexpr auto tile = ck::make_tuple(ck::number<Rows>{}, ck::number<Columns>{});
    const auto matrix = ck::make_naive_tensor_view<ck::address_space_enum::global, Store>(
        data, ck::make_tuple(rows, columns), ck::make_tuple(stride, 1), ck::number<Vector>{}, ck::number<1>{});
    return ck::make_tile_window(ck::pad_tensor_view(matrix, tile, ck::sequence<PadRows, PadColumns>{}), tile,
                                {row, column});
}

// The window of A or B at `first` along M or N, over `depth` elements of K from `first_k`.
template <bool KContiguous, int Extent, int Vector, bool Pad>
CK_TILE_DEVICE auto input_window(const Input* data, int size, int stride, int first, int first_k, int depth) {
    if constexpr (KContiguous)
        return window<Extent, tile_k, Vector, false, pad_k>(data + first_k, size, depth, stride, first, 0);
    else
        return window<tile_k, Extent, Vector, false, Pad>(data + first_k * stride, depth, size, stride, 0, first);
}

template <typename WindowA, typename WindowB, typename... Lds>
CK_TILE_DEVICE auto multiply(const WindowA& a, const WindowB& b, int steps, Lds*... lds) {
    // compv4 claims a hot loop for three steps, where one turn of it and the tail would multiply five.
    const bool hot_loop = Pipeline::BlockHasHotloop(steps) && !(double_lds && steps == 3);
    return Pipeline{}(a, b, steps, hot_loop, Pipeline::GetBlockLoopTailNum(steps), lds...);
}

// A template, so that the host pass, which assumes 64 lanes whatever the target has, never expands it.
template <typename Stage = Pipeline, typename Ending = Epilogue>
CK_TILE_DEVICE void compute_tile(const Arguments& args, int tile, int split) {
    const int all_steps = Partitioner::GetLoopNum(args.k);
    const int first_step = int64_t{all_steps} * split / split_k;
    const int steps = ck::amd_wave_read_first_lane(int(int64_t{all_steps} * (split + 1) / split_k) - first_step);
    if (split_k > 1 && steps == 0) return;  // Never the last split, which adds the D operands.
    const int first_k = ck::amd_wave_read_first_lane(first_step * tile_k);
    const int depth = ck::min(steps * tile_k, args.k - first_k);

    const auto [tile_row, tile_column] = Partitioner{args.m, args.n}.GetOutputTileIndex(tile);
    const int row = ck::amd_wave_read_first_lane(tile_row * tile_m);
    const int column = ck::amd_wave_read_first_lane(tile_column * tile_n);
    const auto a = input_window<std::is_same_v<LayoutA, RowMajor>, tile_m, Stage::GetVectorSizeA(), pad_m>(
        args.a, args.m, args.stride_a, row, first_k, depth);
    const auto b = input_window<std::is_same_v<LayoutB, ColumnMajor>, tile_n, Stage::GetVectorSizeB(), pad_n>(
        args.b, args.n, args.stride_b, column, first_k, depth);

    constexpr int lds_bytes = ck::max(Stage::GetSmemSize(), Ending::GetSmemSize());
    __shared__ char lds[lds_bytes];
    const auto products = [&] {
        if constexpr (Stage::DoubleSmemBuffer) {
            __shared__ char second_lds[lds_bytes];
            return multiply(a, b, steps, lds, second_lds);
        } else {
            return multiply(a, b, steps, lds);
        }
    }();

    auto sums = ck::tile_elementwise_in([](Accumulator sum) { return static_cast<float>(sum); }, products);
    if constexpr (scaled || has_bias || has_row_bias || has_residual)
        fuse(sums, args, row, column, split == split_k - 1);

    // Where CK has no buffer atomic for the output type it uses a flat one, which masks no rows.
    auto out = window<tile_m, tile_n, Ending::GetVectorSizeC(), (split_k > 1), pad_n, store>(
        args.out, args.m, args.n, args.n, row, column);
    if constexpr (cshuffle)
        static_assert(Ending::MPerIterationShuffle == Ending::NumMXdlPerWavePerShuffle * warp_m * warp_tile_m,
                      "CK's epilogue would store rows in the wrong place");
    Ending{}(out, sums, Nothing{}, lds);
}

__global__ __launch_bounds__(threads, k_block_per_cu) void gemm(const Arguments args) {
#if defined(__HIP_DEVICE_COMPILE__)
    static_assert(threads == Pipeline::BlockSize, "the architecture's wave size is not the compiler's");
    if constexpr (persistent) {
        const int tiles = Partitioner::GridSize(args.m, args.n);
        for (int work = blockIdx.x; work < tiles * split_k; work += gridDim.x) {
            ck::block_sync_lds();  // Other waves may still be reading the previous tile from LDS.
            compute_tile(args, work % tiles, work / tiles);
        }
    } else {
        compute_tile(args, blockIdx.x, split_k == 1 ? 0 : blockIdx.y);
    }
#endif
}

}  // namespace instance
