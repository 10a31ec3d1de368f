// The calls that pass through the layer. A line here is all that another needs.
#pragma once

// The header's macros of these names would hide the functions.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define UNWRAP(...) __VA_ARGS__

// How a call fails with the number in the variable error.
#define NULL_AND_ERRNO (errno = error, NULL)
#define MINUS_ONE_AND_ERRNO (errno = error, -1)
#define THE_NUMBER (error)
#define MINUS_THE_NUMBER (-error)

// X is given the result's type, the way of failing, the name, the parameters and the arguments.
#define CALLS(X)                                                                                                     \
	X(struct ibv_context *, NULL_AND_ERRNO, ibv_open_device, (struct ibv_device *device), (device))                  \
	X(int, MINUS_ONE_AND_ERRNO, ibv_close_device, (struct ibv_context *context), (context))                          \
	X(int, THE_NUMBER, ibv_query_device, (struct ibv_context *context, struct ibv_device_attr *attr),                \
	  (context, attr))                                                                                               \
	/* attr is a struct ibv_port_attr that ends after its member flags. */                                           \
	X(int, THE_NUMBER, ibv_query_port, (struct ibv_context *context, uint8_t port, void *attr),                      \
	  (context, port, attr))                                                                                         \
	X(ssize_t, MINUS_THE_NUMBER, _ibv_query_gid_table,                                                               \
	  (struct ibv_context *context, struct ibv_gid_entry *entries, size_t n, uint32_t flags, size_t size),           \
	  (context, entries, n, flags, size))                                                                            \
	X(int, MINUS_ONE_AND_ERRNO, ibv_get_async_event, (struct ibv_context *context, struct ibv_async_event *event),   \
	  (context, event))                                                                                              \
	X(struct ibv_pd *, NULL_AND_ERRNO, ibv_alloc_pd, (struct ibv_context *context), (context))                       \
	X(int, THE_NUMBER, ibv_dealloc_pd, (struct ibv_pd *pd), (pd))                                                    \
	X(struct ibv_mr *, NULL_AND_ERRNO, ibv_reg_mr, (struct ibv_pd *pd, void *addr, size_t length, int access),       \
	  (pd, addr, length, access))                                                                                    \
	X(struct ibv_mr *, NULL_AND_ERRNO, ibv_reg_mr_iova,                                                              \
	  (struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, int access), (pd, addr, length, iova, access))   \
	X(struct ibv_mr *, NULL_AND_ERRNO, ibv_reg_mr_iova2,                                                             \
	  (struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access),                                \
	  (pd, addr, length, iova, access))                                                                              \
	X(struct ibv_mr *, NULL_AND_ERRNO, ibv_reg_dmabuf_mr,                                                            \
	  (struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access),                        \
	  (pd, offset, length, iova, fd, access))                                                                        \
	X(int, THE_NUMBER, ibv_dereg_mr, (struct ibv_mr *mr), (mr))                                                      \
	X(struct ibv_mw *, NULL_AND_ERRNO, ibv_alloc_mw, (struct ibv_pd *pd, enum ibv_mw_type type), (pd, type))         \
	X(int, THE_NUMBER, ibv_bind_mw, (struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind),                \
	  (qp, mw, bind))                                                                                                \
	X(struct ibv_comp_channel *, NULL_AND_ERRNO, ibv_create_comp_channel, (struct ibv_context *context), (context))  \
	X(struct ibv_cq *, NULL_AND_ERRNO, ibv_create_cq,                                                                \
	  (struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel, int vector),          \
	  (context, entries, user, channel, vector))                                                                     \
	X(int, THE_NUMBER, ibv_destroy_cq, (struct ibv_cq *cq), (cq))                                                    \
	X(struct ibv_qp *, NULL_AND_ERRNO, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr), (pd, attr)) \
	X(int, THE_NUMBER, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask), (qp, attr, mask))     \
	X(int, THE_NUMBER, ibv_query_qp,                                                                                 \
	  (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init), (qp, attr, mask, init)) \
	X(int, THE_NUMBER, ibv_destroy_qp, (struct ibv_qp *qp), (qp))                                                    \
	X(struct ibv_ah *, NULL_AND_ERRNO, ibv_create_ah, (struct ibv_pd *pd, struct ibv_ah_attr *attr), (pd, attr))     \
	X(int, THE_NUMBER, ibv_destroy_ah, (struct ibv_ah *ah), (ah))                                                    \
	X(int, THE_NUMBER, ibv_post_send, (struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad),         \
	  (qp, wr, bad))                                                                                                 \
	X(int, THE_NUMBER, ibv_post_recv, (struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad),         \
	  (qp, wr, bad))                                                                                                 \
	X(int, MINUS_THE_NUMBER, ibv_poll_cq, (struct ibv_cq *cq, int n, struct ibv_wc *wcs), (cq, n, wcs))              \
	X(int, THE_NUMBER, ibv_req_notify_cq, (struct ibv_cq *cq, int solicited), (cq, solicited))                       \
	X(int, MINUS_ONE_AND_ERRNO, rdma_get_cm_event,                                                                   \
	  (struct rdma_event_channel *channel, struct rdma_cm_event **event), (channel, event))                          \
	X(int, MINUS_ONE_AND_ERRNO, rdma_ack_cm_event, (struct rdma_cm_event *event), (event))                           \
	X(int, MINUS_ONE_AND_ERRNO, rdma_create_id,                                                                      \
	  (struct rdma_event_channel *channel, struct rdma_cm_id **id, void *user, enum rdma_port_space space),          \
	  (channel, id, user, space))                                                                                    \
	X(int, MINUS_ONE_AND_ERRNO, rdma_destroy_id, (struct rdma_cm_id *id), (id))                                      \
	X(int, MINUS_ONE_AND_ERRNO, rdma_set_option,                                                                     \
	  (struct rdma_cm_id *id, int level, int name, void *value, size_t size), (id, level, name, value, size))        \
	X(int, MINUS_ONE_AND_ERRNO, rdma_bind_addr, (struct rdma_cm_id *id, struct sockaddr *addr), (id, addr))          \
	X(int, MINUS_ONE_AND_ERRNO, rdma_listen, (struct rdma_cm_id *id, int backlog), (id, backlog))                    \
	X(int, MINUS_ONE_AND_ERRNO, rdma_resolve_addr,                                                                   \
	  (struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int ms), (id, from, to, ms))               \
	X(int, MINUS_ONE_AND_ERRNO, rdma_resolve_route, (struct rdma_cm_id *id, int ms), (id, ms))                       \
	X(int, MINUS_ONE_AND_ERRNO, rdma_init_qp_attr, (struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask),     \
	  (id, attr, mask))                                                                                              \
	X(int, MINUS_ONE_AND_ERRNO, rdma_connect, (struct rdma_cm_id *id, struct rdma_conn_param *param), (id, param))   \
	X(int, MINUS_ONE_AND_ERRNO, rdma_establish, (struct rdma_cm_id *id), (id))                                       \
	X(int, MINUS_ONE_AND_ERRNO, rdma_accept, (struct rdma_cm_id *id, struct rdma_conn_param *param), (id, param))    \
	X(int, MINUS_ONE_AND_ERRNO, rdma_reject, (struct rdma_cm_id *id, const void *data, uint8_t length),              \
	  (id, data, length))                                                                                            \
	X(int, MINUS_ONE_AND_ERRNO, rdma_disconnect, (struct rdma_cm_id *id), (id))
